"""The report as HTML: a fragment for a notebook, or a page that needs no other file and runs no script."""

from collections.abc import Iterable, Iterator
from html import escape
from pathlib import Path

from torchstray.report import dry_run, folding, memory_html, profile_html, wording
from torchstray.report.finding import Finding
from torchstray.report.markup import element, label, prose
from torchstray.report.report import Report
from torchstray.report.sources import Sources

# Folded branches can be opened, unless there are so many that they would bloat a saved notebook.
_MOST_BRANCHES_TO_UNFOLD = 1500

_PAGE = """\
<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>torchstray: {title}</title>
<style>
:root {{ color-scheme: light dark; }}
body {{ max-width: 60rem; margin: 2rem auto; padding: 0 1rem; background: #fff; color: #1c2128; }}
@media (prefers-color-scheme: dark) {{ body {{ background: #14171c; color: #e4e8ee; }} }}
</style>
</head>
<body>
{body}
</body>
</html>
"""


def render(report: Report, sources: Sources) -> str:
    """A whole page."""
    page = _PAGE.format(title=wording.tally(report), body=fragment(report, sources))
    # As ASCII, it is what it declares itself to be whatever the encoding of the pipe that carries it.
    return page.encode("ascii", "xmlcharrefreplace").decode()


def fragment(report: Report, sources: Sources) -> str:
    """One element, whose styles reach nothing outside it."""
    sheets = ["report.css", *["memory.css"] * bool(report.memory), *["profile.css"] * bool(report.profile)]
    styles = "".join(Path(__file__).with_name(sheet).read_text("utf-8") for sheet in sheets)
    parts = [
        _header(report),
        "".join(_tree(folding.rows(report, unfold_up_to=_MOST_BRANCHES_TO_UNFOLD))),
        *(_finding(finding, sources) for finding in report.findings),
        memory_html.section(report.memory, report.complete) if report.memory else "",
        profile_html.section(report.profile, sources) if report.profile else "",
        *map(_section, dry_run.sections(report.dry_run, sources)),
        _not_run(report, sources),
        *(element("div", "caveat", label("caveat") + prose(caveat)) for caveat in report.caveats),
    ]
    # Without the last two classes, Jupyter typesets whatever stands between two dollar signs.
    opening = f'<div class="torchstray tex2jax_ignore mathjax_ignore">\n<style>\n{styles}</style>'
    return "\n".join([opening, *filter(None, parts), "</div>"])


def _text(text: str) -> str:
    return escape(wording.printable(text))


def _header(report: Report) -> str:
    counts = wording.counts(report).items()
    pills = "".join(
        element("span", f"pill {level}", wording.counted(number, level)) for level, number in counts
    )
    pills += "" if report.complete else element("span", "pill warning", "incomplete")
    title = element("span", "brand", "torchstray") + (pills or element("span", "pill good", "No findings"))
    summary = prose(f"{report.summary} {wording.fixable(report)}".strip())
    return element("header", "header", element("div", "title", title) + element("div", "summary", summary))


def _section(section: dry_run.Section) -> str:
    heading = element("div", "caveat", label(section.label) + prose(section.heading))
    return heading + (element("pre", "code", "\n".join(map(_text, section.rows))) if section.rows else "")


def _not_run(report: Report, sources: Sources) -> str:
    if not (blocks := wording.not_run(report, sources)):
        return ""
    heading = element("div", "caveat", label("not run") + prose(wording.NOT_RUN_HEADING))
    return heading + element("pre", "code", escape("\n".join(blocks)))


def _badge(finding: Finding) -> str:
    return element("span", f"pill {finding.severity}", f"{finding.severity} · {finding.rule}")


def _finding(finding: Finding, sources: Sources) -> str:
    place = _text(sources.place(finding.file, finding.line, finding.cell)) if finding.file else ""
    parts = [
        element("div", "heading", _badge(finding) + element("span", "place", place)),
        element("div", "message", prose(finding.message)),
    ]
    if code := wording.snippet(finding, sources).lstrip():
        parts.append(element("pre", "code", element("span", "number", str(finding.line)) + escape(code)))
    parts.append(element("div", "use", escape(wording.use(finding, sources))))
    parts.append(element("div", "detail", prose(finding.detail)))
    if remedy := "\n".join(wording.printable_lines(finding.help)):
        parts.append(label("help") + element("pre", "code remedy", escape(remedy)))
    if finding.fix:
        parts.append(element("div", "fix", label("fix") + prose(wording.FIX_LABELS[finding.fix])))
    return element("section", f"finding {finding.severity}", "".join(parts))


def _tree(rows: Iterable[folding.Row]) -> Iterator[str]:
    """Nested `<details>`, open down to each finding."""
    listed = list(rows)
    if not listed:
        return
    yield '<div class="ts-tree">'
    for row, next_depth in zip(listed, [*(row.depth for row in listed[1:]), 0], strict=True):
        if next_depth > row.depth:
            opened = "" if row.folded else " open"
            yield f"<details{opened}>{_row('summary', row)}" + '<div class="ts-children">'
        else:
            yield _row("div", row) + "</div></details>" * (row.depth - next_depth)
    yield "</div>"


def _row(tag: str, row: folding.Row) -> str:
    parts = [
        element("span", "name", _text(row.name or row.kind)),
        element("span", "kind", _text(row.kind) if row.name else ""),
        element("span", "folded", row.folded),
        *dict.fromkeys(map(_badge, row.findings)),
    ]
    state = "healthy" if row.healthy else "stray" if row.findings else ""
    return element(tag, f"row {state}", " ".join(filter(None, parts)) or " ")
