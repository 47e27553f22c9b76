"""The report as a person reads it. One layout serves the terminal, which colours it, and everything else."""

import re
from collections.abc import Iterable, Iterator

from torchstray.report import dry_run, folding, memory_wording, profile_text, wording
from torchstray.report.finding import Finding, Severity
from torchstray.report.report import Report
from torchstray.report.sources import Sources
from torchstray.report.spans import Line, Role, Span, wrapped

_DETAIL_WIDTH = 100
_CI_COMMAND = re.compile(r"\s*(::|##\w*\[)")


def render(report: Report, sources: Sources | None = None) -> str:
    """The whole report as plain text."""
    return _plain(layout(report, sources or Sources())) + "\n"


def describe(finding: Finding, sources: Sources | None = None) -> str:
    """One finding as plain text, with no line end after it."""
    return _plain(map(_as_text, _finding(finding, sources or Sources(), None)))


def layout(report: Report, sources: Sources, width: int | None = None) -> Iterator[Line]:
    """The lines of the report. Prose is wrapped to a terminal's `width`, and code never is.

    With no width only the detail is wrapped, so that a message or an error can be searched for in a log.
    """
    return map(_as_text, _lines(report, sources, width))


def _as_text(line: Line) -> Line:
    """In a CI log, a line that starts with `::` or `##` and a bracket is a command."""
    return [("\\", Role.FAINT), *line] if _CI_COMMAND.match(_plain([line])) else line


def _lines(report: Report, sources: Sources, width: int | None) -> Iterator[Line]:
    for finding in report.findings:
        yield from _finding(finding, sources, width)
        yield []
    rows = list(folding.rows(report))
    if rows and not rows[0].healthy:
        yield from _tree(rows)
        yield []
    if report.profile:
        yield from profile_text.layout(report.profile, sources, width)
        yield []
    if report.memory:
        sentences = wording.printable(memory_wording.in_one_line(report.memory, report.complete))
        yield from wrapped([("memory:", Role.MARGIN), (f" {sentences}", Role.PLAIN)], width)
    for section in dry_run.sections(report.dry_run, sources):
        heading = f" {wording.printable(section.heading)}"
        yield from wrapped([(f"{section.label}:", Role.MARGIN), (heading, Role.PLAIN)], width)
        yield from ([(f"  {wording.printable(row)}", Role.PLAIN)] for row in section.rows)
    if blocks := wording.not_run(report, sources):
        yield from wrapped([("not run:", Role.MARGIN), (f" {wording.NOT_RUN_HEADING}", Role.PLAIN)], width)
        yield from ([(f"  {block}", Role.PLAIN)] for block in blocks)
    for caveat in report.caveats:
        yield from wrapped([("caveat:", Role.MARGIN), (f" {wording.printable(caveat)}", Role.PLAIN)], width)
    worst = next(iter(wording.counts(report)), Role.GOOD if report.complete else Severity.WARNING)
    summary = f" {wording.printable(report.summary)}".rstrip()
    yield from wrapped([(wording.tally(report), worst), (summary, Role.PLAIN)], width, indent="")
    if hint := wording.fixable(report):
        yield [(hint, Role.PLAIN)]


def _plain(lines: Iterable[Line]) -> str:
    return "\n".join("".join(text for text, _ in line) for line in lines)


def _finding(finding: Finding, sources: Sources, width: int | None) -> Iterator[Line]:
    yield from wrapped([_label(finding), (f": {wording.printable(finding.message)}", Role.STRONG)], width)
    yield from _blamed_line(finding, sources)
    if sentence := wording.use(finding, sources):
        place, quote, error = sentence.partition(' "')
        yield from wrapped([(f"  {place}", Role.PLAIN), (quote + error, Role.FAINT)], width)
    for paragraph in filter(None, wording.printable_lines(finding.detail)):
        yield from wrapped([(f"  {paragraph}".rstrip(), Role.PLAIN)], width or _DETAIL_WIDTH, indent="  ")
    yield from _help(wording.printable_lines(finding.help))
    if finding.fix:
        yield [("  fix: ", Role.MARGIN), (wording.FIX_LABELS[finding.fix], Role.PLAIN)]


def _label(finding: Finding) -> tuple[str, Severity]:
    return f"{finding.severity}[{finding.rule}]", Severity(finding.severity)


def _blamed_line(finding: Finding, sources: Sources) -> Iterator[Line]:
    if finding.file is None:
        return
    place = sources.place(finding.file, finding.line, finding.cell)
    yield [("  --> ", Role.MARGIN), (wording.printable(place), Role.PLAIN)]
    if code := wording.snippet(finding, sources):
        yield [(f"  {finding.line:>3} | ", Role.MARGIN), (code, Role.PLAIN)]


def _help(code: list[str]) -> Iterator[Line]:
    if len(code) == 1:
        yield [("  help: ", Role.MARGIN), (code[0], Role.REMEDY)]
    elif code:
        # A block starts on a line of its own, so that whole lines can be selected and pasted.
        yield [("  help:", Role.MARGIN)]
        yield from ([(f"    {line}".rstrip(), Role.REMEDY)] for line in code)


def _tree(rows: Iterable[folding.Row]) -> Iterator[Line]:
    guides: list[str] = []
    for row in rows:
        line: list[Span] = []
        if row.depth:
            del guides[row.depth - 1 :]
            line.append(("".join(guides) + ("└── " if row.last else "├── "), Role.FAINT))
            guides.append("    " if row.last else "│   ")
        title = wording.printable(": ".join(filter(None, (row.name, row.kind))))
        line.append((title, Role.FAINT if row.healthy else Role.STRONG if row.findings else Role.PLAIN))
        if row.folded:
            line.append((f" ({row.folded})", Role.FAINT))
        for index, label in enumerate(dict.fromkeys(map(_label, row.findings))):
            line += [(", " if index else "  <-- ", Role.FAINT), label]
        yield line
