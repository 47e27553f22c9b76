"""Telling the user which edits were made, what was proved of each, and which findings are left."""

from collections.abc import Iterator

from torchstray.fixing.proof import ValueCheck, Version
from torchstray.fixing.search import EditSearch, EditStep, Fixed
from torchstray.lint.files.diff import unified_diff
from torchstray.lint.safety.verdict import Unsafe
from torchstray.report.finding import Finding
from torchstray.report.sources import Sources
from torchstray.report.wording import counted, printable

_VALUES = {
    ValueCheck.SAME: "The values are the same.",
    ValueCheck.SAME_SO_FAR: "The values are the same, up to where the program used to fail.",
    ValueCheck.CHANGED: "The values have changed.",
    ValueCheck.UNSTEADY: "The values differ from run to run, so they were not compared.",
    ValueCheck.NONE: "There were no values to compare.",
}


def account(search: EditSearch, names: Sources, is_written: bool) -> str:
    """Lines are numbered as on disk afterwards. Edits that are not written are shown by a patch instead."""
    on_disk = search.version if is_written or not search.fixed else search.fixed[0].steps[0].before

    def heading(label: str, finding: Finding, version: Version) -> Iterator[str]:
        yield f"{label}[{finding.rule}]: {finding.message}"
        if place := version.code.counterpart(finding.location, on_disk.code) or finding.location:
            yield f"  --> {names.place(place.file, place.line, place.cell)}"

    lines: list[str] = []
    for fixed in search.fixed:
        for step in fixed.steps:
            lines += heading("fixed" if is_written else "would fix", step.finding, step.before)
            lines += _changed_lines(step) if is_written else ()
            if isinstance(step.candidate.safety, Unsafe):
                lines.append(f"  unsafe: {step.candidate.safety.reason}.")
        lines += [f"  proved: {_proof(fixed)}", ""]
    for left in search.left:
        lines += [*heading("left", left.finding, left.version), f"  why: {left.reason.rstrip('.')}.", ""]
    return "".join(f"{printable(line)}\n" for line in lines)


def tally(search: EditSearch) -> str:
    steps = [step for fixed in search.fixed for step in fixed.steps]
    return f"{counted(len(steps), 'finding')} in {counted(len(search.version.code.edited), 'file')}"


def _proof(fixed: Fixed) -> str:
    subject = "it is" if len(fixed.steps) == 1 else f"these {len(fixed.steps)} are"
    return f"in another run {subject} gone, and nothing new is found. {_VALUES[fixed.values]}"


def _changed_lines(step: EditStep) -> Iterator[str]:
    path = step.candidate.path
    before, after = (each.code.workspace.content(path) for each in (step.before, step.after))
    for line in unified_diff(path, before, after).decode(errors="replace").splitlines():
        if line.startswith(("-", "+")) and not line.startswith(("--- ", "+++ ")) and line[1:].strip():
            yield f"  {line[0]} {line[1:].strip()}"
