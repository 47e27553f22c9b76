"""A finding with its fix. Both are plain data, so that they can come back from a worker process."""

from dataclasses import dataclass

from torchstray.lint.files.source import Edit
from torchstray.lint.flow.trace import Site
from torchstray.report.finding import Finding, FixSafety, Location, Severity
from torchstray.rules import Rule
from torchstray.rules.remedies import with_imports


@dataclass(frozen=True)
class Fix:
    """Edits to the file of the finding."""

    edits: tuple[Edit, ...]
    checksum: int
    """Of the text that the edits were made for."""
    changes: str = ""
    """What it changes beyond the device, as a sentence. A fix that changes anything is unsafe."""


@dataclass(frozen=True)
class Diagnostic:
    finding: Finding
    fix: Fix | None = None
    is_guess: bool = False
    """It rests on a caller that cannot be seen."""


def diagnose(
    rule: Rule,
    severity: Severity,
    site: Site,
    message: str,
    *,
    detail: str | None = None,
    help: str,
    path: str | None = None,
    used_at: Site | None = None,
    fix: Fix | None = None,
    is_guess: bool = False,
) -> Diagnostic:
    place, detail = locate(site), detail or rule.explanation
    if severity is Severity.NOTE:
        fix = None
    finding = Finding(
        rule=rule,
        severity=severity,
        message=message,
        path=path,
        file=place.file,
        line=place.line,
        cell=place.cell,
        used_at=locate(used_at) if used_at and locate(used_at) != place else None,
        detail=f"{detail} {fix.changes}".rstrip() if fix else detail,
        help=with_imports(help, site.file.tree),
        fix=None if fix is None else FixSafety.UNSAFE if fix.changes else FixSafety.SAFE,
    )
    return Diagnostic(finding, fix, is_guess)


def locate(site: Site) -> Location:
    return site.file.source.locate(site.node.lineno)
