"""Whether a project ever runs the lines of a finding.

A fault in a method that nothing calls, or behind an option that nothing sets, harms nobody today. Callers are
found by name in the whole project. Whatever cannot be followed counts as run, but a fault behind a condition
that cannot be settled is not proved.
"""

from torchstray.lint.codebases import Codebases
from torchstray.lint.diagnostic import Diagnostic
from torchstray.lint.files.source import UnusableFileError
from torchstray.lint.safety.verdict import NotShownError
from torchstray.lint.usage.reach import conditions_of, why_never_run


def why_unused(diagnostic: Diagnostic, codebases: Codebases) -> str | None:
    """A sentence that says why the project never meets this fault, if that can be shown."""
    for spans in filter(None, (diagnostic.causes, diagnostic.uses)):
        code = codebases.around(spans[0].path)
        try:
            reasons = [why_never_run(span, code) for span in spans]
        except (NotShownError, UnusableFileError, RecursionError):
            continue
        if all(reasons):
            return reasons[0]
    return None


def why_uncertain(diagnostic: Diagnostic, codebases: Codebases) -> str | None:
    """A sentence that names a condition which all ways to this fault depend on, if there is one."""
    for spans in filter(None, (diagnostic.uses, diagnostic.causes)):
        code = codebases.around(spans[0].path)
        try:
            first, *others = (conditions_of(span, code) for span in spans)
        except (NotShownError, UnusableFileError, RecursionError):
            continue
        for condition in first:
            if all(condition in each for each in others):
                return f"It is met only if `{condition}`."
    return None
