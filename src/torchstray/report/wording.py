"""The sentences that several formats share."""

import re
from collections.abc import Sequence

from torchstray.report.finding import Finding, FixSafety, Severity
from torchstray.report.report import Report
from torchstray.report.sources import Sources

FIX_LABELS = {
    FixSafety.SAFE: "safe; `--fix` applies it",
    FixSafety.UNSAFE: "may change behaviour; `--fix --unsafe-fixes` applies it",
}
NOT_RUN_HEADING = "This code touches tensors or devices, and never ran, so it was not checked:"
_LONGEST_SNIPPET = 240
_MOST_NOT_RUN = 5

# Terminal controls, line breaks, overrides of the writing direction, and what no encoding can write.
_UNPRINTABLE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(line: str) -> str:
    """`line` with its control characters spelt out, so that a user's text cannot steer the display."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], line)


def printable_lines(text: str) -> list[str]:
    """A line break inside backticks belongs to a name, and is spelt out too."""
    text = re.sub(r"`[^`]*`", lambda name: printable(name[0]), text.strip("\r\n"))
    return [printable(line) for line in re.split(r"\r?\n", text)] if text.strip() else []


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def first_few(items: Sequence[str], most: int) -> str:
    """`a, b, c and 2 more`."""
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")


def counts(report: Report) -> dict[Severity, int]:
    """How many findings there are of each severity that occurs, worst first."""
    numbers = {level: sum(each.severity == level for each in report.findings) for level in Severity}
    return {level: number for level, number in numbers.items() if number}


def tally(report: Report) -> str:
    """`2 errors, 1 warning.` It gives no clean bill for a run that did not finish."""
    found = ", ".join(counted(number, level) for level, number in counts(report).items())
    if report.complete:
        return f"{found or 'No findings'}."
    return f"{found}. The run is incomplete." if found else "The run is incomplete, and found nothing so far."


def not_run(report: Report, sources: Sources) -> list[str]:
    """A few lines that name the code that never ran: the longest blocks, in the order of the source."""
    longest = set(sorted(report.not_run, key=lambda each: each.start.line - each.end_line)[:_MOST_NOT_RUN])
    lines = []
    for block in filter(longest.__contains__, report.not_run):
        place = sources.place(block.start.file, block.start.line, block.start.cell)
        span = f"{place}-{block.end_line}" if block.end_line > block.start.line else place
        lines.append(printable(f"{span}  {block.title}".rstrip()))
    if more := len(report.not_run) - len(lines):
        lines.append(f"and {more:,} more, which `--format json` lists")
    return lines


def fixable(report: Report) -> str:
    """How many findings `check` could rewrite. Empty if none."""
    safe = sum(each.fix == FixSafety.SAFE for each in report.findings)
    unsafe = sum(each.fix == FixSafety.UNSAFE for each in report.findings)
    if safe and unsafe:
        return f"{safe:,} fixable with `--fix`, and {unsafe:,} more with `--fix --unsafe-fixes`."
    if unsafe:
        return f"{unsafe:,} fixable with `--fix --unsafe-fixes`."
    return f"{safe:,} fixable with `--fix`." if safe else ""


def snippet(finding: Finding, sources: Sources) -> str:
    """The blamed line, fit to be shown. Empty if it cannot be read."""
    code = ((finding.location and sources.line(finding.location)) or "").rstrip()
    return printable(code[:_LONGEST_SNIPPET]) + (" ..." if len(code) > _LONGEST_SNIPPET else "")


def use(finding: Finding, sources: Sources) -> str:
    """Where the finding did harm, and what the real device says there. Empty if neither is known."""
    parts = []
    if at := finding.used_at:
        parts.append(f"used at {sources.place(at.file, at.line, at.cell)}")
    if finding.raises:
        parts.append(f'the device raises "{finding.raises}"')
    return printable(", where ".join(parts))


def explanation(finding: Finding, sources: Sources) -> str:
    """All that a finding says, for a reader who is already shown its rule and its line."""
    remedy = printable_lines(finding.help)
    lines = [printable(finding.message), use(finding, sources), *printable_lines(finding.detail)]
    return "\n".join([*filter(None, lines), *(["help:", *remedy] if remedy else [])])
