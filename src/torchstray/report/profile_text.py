"""A profile as a table, for the terminal."""

from collections.abc import Iterator, Sequence

from torchstray.report import profile_wording as words
from torchstray.report import quantities, wording
from torchstray.report.profile import Profile
from torchstray.report.sources import Sources
from torchstray.report.spans import Line, Role, wrapped

_WIDTH_IN_A_LOG = 110
_LONGEST_PLACE = 28
_SHORTEST_CODE = 14
_BAR = 30


def layout(profile: Profile, sources: Sources, width: int | None) -> Iterator[Line]:
    width = width or _WIDTH_IN_A_LOG
    verdict = f" {profile.verdict or 'no verdict'}"
    headline = f" {wording.printable(words.headline(profile))}"
    yield from wrapped([("profile:", Role.MARGIN), (verdict, Role.STRONG), (headline, Role.PLAIN)], width)
    yield from _paragraph(words.reason(profile), Role.PLAIN, width)
    for section in (
        _bars(profile, width),
        _table(profile, sources, width),
        _changes(profile, sources, width),
    ):
        if lines := list(section):
            yield from ([], *lines)
    yield []
    for sentence in words.small_print(profile):
        yield from _paragraph(sentence, Role.FAINT, width)


def _paragraph(text: str, role: Role, width: int) -> Iterator[Line]:
    return wrapped([(f"  {wording.printable(text)}", role)], width, indent="  ")


def _bars(profile: Profile, width: int) -> Iterator[Line]:
    if profile.verdict is None:
        return
    title = wording.printable(f"  Estimated time per {profile.unit}.")
    yield from wrapped([(title, Role.STRONG), (f" {words.OVERLAP}", Role.FAINT)], width, indent="  ")
    longest = max(profile.step.seconds.values())
    for kind, seconds in profile.step.seconds.items():
        figure = quantities.duration(seconds) if seconds else "-"
        bar = "█" * round(_BAR * seconds / longest)
        role = Role.MARGIN if kind is profile.verdict else Role.FAINT
        yield [(f"    {words.COSTS[kind]:<19}{figure:>7}", Role.PLAIN), (f"  {bar}".rstrip(), role)]


def _table(profile: Profile, sources: Sources, width: int) -> Iterator[Line]:
    if not profile.lines:
        return
    lines, others = words.costliest(profile)
    rows = [[_tail(words.place(line, sources)), *words.cells(line.step.counts)] for line in lines]
    totals = [[name, *words.cells(counts)] for name, counts in words.summary_rows(profile)]
    header = ["line", *words.COLUMNS]
    widths = [max(map(len, column)) for column in zip(header, *rows, *totals, strict=True)]
    room = width - len(_row(header, widths)) - 2

    yield from _paragraph(f"{words.table_title(profile)}:", Role.STRONG, width)
    yield [(_row(header, widths), Role.FAINT)]
    for line, row in zip(lines, rows, strict=True):
        code = _head(words.code(line, sources), room) if room >= _SHORTEST_CODE else ""
        yield [(_row(row, widths), Role.PLAIN), (f"  {code}".rstrip(), Role.FAINT)]
    if others:
        yield [(f"    and {wording.counted(others, 'cheaper line')}", Role.FAINT)]
    yield [(_row(totals[0], widths), Role.STRONG)]
    yield from ([(_row(row, widths), Role.FAINT)] for row in totals[1:])


def _row(cells: Sequence[str], widths: Sequence[int]) -> str:
    figures = (cell.rjust(width) for cell, width in zip(cells[1:], widths[1:], strict=True))
    return "    " + "  ".join([cells[0].ljust(widths[0]), *figures])


def _head(text: str, room: int) -> str:
    return text if len(text) <= room else f"{text[: room - 3]}..."


def _tail(text: str) -> str:
    return text if len(text) <= _LONGEST_PLACE else f"...{text[3 - _LONGEST_PLACE :]}"


def _changes(profile: Profile, sources: Sources, width: int) -> Iterator[Line]:
    if profile.changes:
        yield from _paragraph("What would help most, and the time that each might save:", Role.STRONG, width)
    for change in profile.changes:
        place = f" {words.place(change, sources)}:" if change.location else ""
        advice = f"{place} {wording.printable(change.advice)}"
        yield from wrapped(
            [(f"    {words.saving(change):>3} ", Role.REMEDY), (advice, Role.PLAIN)], width, " " * 9
        )
