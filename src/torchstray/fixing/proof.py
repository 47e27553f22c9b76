"""Comparing a run of the edited program with a run from before the edit."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from enum import Enum, auto

from torchstray.diagnose.findings import cause_of
from torchstray.fixing.code import Code
from torchstray.fixing.trials import Trial
from torchstray.report.finding import Finding, Location, Severity


@dataclass(frozen=True)
class Version:
    """The program with some edits, and a run of it."""

    code: Code
    trial: Trial
    watched: frozenset[Location]

    @property
    def findings(self) -> tuple[Finding, ...]:
        return self.trial.outcome.report.at_least(Severity.WARNING)

    @property
    def has_failed(self) -> bool:
        return bool(self.trial.outcome.status)

    def cause(self, finding: Finding, other: "Version") -> Hashable:
        """What stays the same of a finding when lines move. Its line is given as it is in `other`."""
        place = self.code.counterpart(finding.location, other.code)
        if place is not None:
            finding = replace(finding, file=place.file, line=place.line)
        return cause_of(finding), place and place.cell, place is None


class ValueCheck(Enum):
    SAME = auto()
    SAME_SO_FAR = auto()
    """Up to where the program used to fail."""
    CHANGED = auto()
    UNSTEADY = auto()
    """Two runs of the same program differ, so nothing can be shown."""
    NONE = auto()
    """It is a dry run, or the program calls no layer and prints no number."""


def obstacles(finding: Finding, before: Version, after: Version) -> list[Finding]:
    """The findings that keep the edits from being proved: `finding` if it is still there, and any new one."""
    known = {before.cause(each, before): each.severity.rank for each in before.findings}
    del known[before.cause(finding, before)]
    return [each for each in after.findings if each.severity.rank > known.get(after.cause(each, before), -1)]


def setback(before: Version, after: Version) -> str | None:
    """Why a finding may be gone only because its line no longer runs, or runs unchecked."""
    old, new = before.trial.outcome, after.trial.outcome
    if after.has_failed and (new.status, after.trial.error) != (old.status, before.trial.error):
        return f"the program then fails: {after.trial.error or f'status {new.status}'}"
    if new.report.faults or (old.report.complete and not new.report.complete):
        return "the run is then not complete"
    if not before.has_failed and old.report.complete:
        skipped = [
            (before.code.counterpart(each.start, before.code), each.end_line) for each in old.report.not_run
        ]
        for block in new.report.not_run:
            place = after.code.counterpart(block.start, before.code)
            if place is not None and not any(_holds(start, end, place) for start, end in skipped):
                return f"line {place.line} then no longer runs"
    return None


def _holds(start: Location | None, end_line: int, place: Location) -> bool:
    return (
        start is not None
        and replace(place, line=start.line) == start
        and start.line <= place.line <= end_line
    )


class ValueChecker:
    def __init__(self, first: Trial, second: Trial) -> None:
        """Two runs of the unedited program show what differs by chance."""
        self._is_steady = first.values.are_repeated_in(second.values)
        self._unsteady_lines = first.values.unsteady_lines(second.values)

    def check(self, before: Version, after: Version) -> ValueCheck:
        if before.trial.values.is_empty:
            return ValueCheck.NONE
        if not self._is_steady:
            return ValueCheck.UNSTEADY
        goes_further = before.has_failed and before.trial.error != after.trial.error
        if not before.trial.values.are_kept_in(after.trial.values, self._unsteady_lines, goes_further):
            return ValueCheck.CHANGED
        return ValueCheck.SAME_SO_FAR if goes_further else ValueCheck.SAME
