"""A profile as charts and a table. The bars are plain elements, so the page still runs no script."""

from collections.abc import Iterable
from html import escape

from torchstray.report import profile_wording as words
from torchstray.report import quantities
from torchstray.report.markup import element, label, prose
from torchstray.report.profile import Cost, Counts, Profile, ProfiledLine, Verdict
from torchstray.report.sources import Sources


def section(profile: Profile, sources: Sources) -> str:
    verdict = element("span", f"pill {profile.verdict or 'note'}", profile.verdict or "no verdict")
    parts = [
        element("div", "heading", label("profile") + verdict + prose(words.headline(profile))),
        element("div", "message", prose(words.reason(profile))),
        _chart(profile),
        _table(profile, sources),
        _changes(profile, sources),
        *(element("div", "use", prose(sentence)) for sentence in words.small_print(profile)),
    ]
    return element("section", "profile", "".join(parts))


def _part(title: str, content: str) -> str:
    return element("div", "part", element("div", "caption", prose(title)) + content) if content else ""


def _bar(segments: Iterable[tuple[str, float, str]]) -> str:
    """Each segment is a class, a share of the full width, and a tooltip."""
    fills = (
        f'<span class="ts-fill ts-{kind}" style="width: {min(share, 1):.2%}" title="{escape(tip)}"></span>'
        for kind, share, tip in segments
        if share
    )
    return f'<span class="ts-bar">{"".join(fills)}</span>'


def _segment(kind: Verdict, seconds: float, longest: float) -> tuple[str, float, str]:
    return kind, seconds / longest, f"{words.COSTS[kind]}: about {quantities.duration(seconds)}"


def _chart(profile: Profile) -> str:
    if profile.verdict is None:
        return ""
    longest = max(profile.step.seconds.values())
    rows = (
        element("span", f"key {kind}", words.COSTS[kind])
        + element("span", "figure", quantities.duration(seconds) if seconds else "-")
        + _bar([_segment(kind, seconds, longest)])
        for kind, seconds in profile.step.seconds.items()
    )
    chart = element("div", "chart", "".join(rows)) + element("div", "use", words.OVERLAP)
    return _part(f"Estimated time per {profile.unit}", chart)


def _table(profile: Profile, sources: Sources) -> str:
    if not profile.lines:
        return ""
    lines, others = words.costliest(profile)
    longest = max((words.weight(line.step) for line in lines), default=0)
    rows = [
        "<tr>" + "".join(f"<th>{name}</th>" for name in ("line", *words.COLUMNS, "estimated time")) + "</tr>"
    ]
    rows += (
        _row("line", _source(line, sources), line.step.counts, _stack(line.step, longest)) for line in lines
    )
    if others:
        rows.append(f'<tr class="ts-once"><td colspan="8">and {others:,} cheaper</td></tr>')
    for index, (name, counts) in enumerate(words.summary_rows(profile)):
        rows.append(_row("once" if index else "total", escape(name), counts))
    return _part(
        words.table_title(profile), element("div", "scroll", element("table", "lines", "".join(rows)))
    )


def _source(line: ProfiledLine, sources: Sources) -> str:
    place, code = escape(words.place(line, sources)), escape(words.code(line, sources))
    return element("div", "where", place) + element("div", "snippet", code)


def _stack(cost: Cost, longest: float) -> str:
    return _bar(_segment(kind, seconds, longest) for kind, seconds in cost.seconds.items())


def _row(kind: str, name: str, counts: Counts, bar: str = "") -> str:
    return element("tr", kind, "".join(f"<td>{cell}</td>" for cell in (name, *words.cells(counts), bar)))


def _changes(profile: Profile, sources: Sources) -> str:
    rows = (
        element("span", "pill good", words.saving(change))
        + element(
            "span",
            "advice",
            prose(change.advice) + element("span", "where", escape(words.place(change, sources))),
        )
        for change in profile.changes
    )
    return _part(
        "What would help most, and the time that each might save", element("div", "changes", "".join(rows))
    )
