"""What a dry run reached, and the shortcuts that it took."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torchstray.report.finding import Location
from torchstray.report.sources import Sources

_MOST_LISTED = 6


@dataclass(frozen=True)
class CutLoop:
    location: Location
    title: str
    ran: int
    total: int | None
    """How many iterations it has in the real job, if that is known."""


@dataclass(frozen=True)
class EarlyBranch:
    """A test that was answered as it would be later in the real job."""

    location: Location
    title: str


@dataclass(frozen=True)
class FileChange:
    path: str
    kind: str
    """`created`, `replaced` or `deleted`."""


@dataclass(frozen=True, kw_only=True)
class DryRun:
    trained: bool
    evaluated: bool
    """Whether a model was called without gradients."""
    saved: bool
    resumed_from: str | None
    loops: tuple[CutLoop, ...]
    branches: tuple[EarlyBranch, ...]
    files: tuple[FileChange, ...]
    """What the real job would do to the disk."""


@dataclass(frozen=True)
class Section:
    """A part of the summary, as every format shows it. Its text is the user's, and not yet printable."""

    label: str
    heading: str
    rows: Sequence[str] = ()


def sections(dry_run: DryRun | None, sources: Sources) -> Iterator[Section]:
    if dry_run is None:
        return
    yield Section("reached", _reached(dry_run, sources))
    if dry_run.loops:
        rows = [f"{_place(each.location, sources)}  {each.title}: {_share(each)}" for each in dry_run.loops]
        yield Section("cut", "These loops ran only their first iterations and a few late ones:", _few(rows))
    if dry_run.files:
        files = sorted(dry_run.files, key=lambda each: each.kind == "created")
        rows = [f"{sources.name(each.path)}  ({each.kind})" for each in files]
        yield Section("files", "None was changed. The real job would change these:", _few(rows))


def _reached(dry_run: DryRun, sources: Sources) -> str:
    resume = f"a resume from {sources.name(dry_run.resumed_from)}" if dry_run.resumed_from else "a resume"
    parts = {
        "training": dry_run.trained,
        "evaluation": dry_run.evaluated,
        "saving": dry_run.saved,
        resume: bool(dry_run.resumed_from),
    }
    reached = ", ".join(part for part, was in parts.items() if was)
    missing = ", ".join(part for part, was in parts.items() if not was)
    return " ".join(
        filter(
            None,
            [
                f"{reached[:1].upper()}{reached[1:]}." if reached else "Nothing.",
                missing and f"Not seen: {missing}.",
            ],
        )
    )


def _share(loop: CutLoop) -> str:
    return f"{loop.ran:,} of {loop.total:,}" if loop.total else f"left after {loop.ran:,}"


def _few(rows: list[str]) -> list[str]:
    if len(rows) <= _MOST_LISTED:
        return rows
    return [
        *rows[: _MOST_LISTED - 1],
        f"and {len(rows) - _MOST_LISTED + 1:,} more, which `--format json` lists",
    ]


def _place(location: Location, sources: Sources) -> str:
    """A library's file is named from its package."""
    return sources.place(location.file, location.line, location.cell).rpartition("-packages/")[2]
