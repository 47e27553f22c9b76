"""Where a program's time on a GPU would go. Counts are counted, and times are estimated."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Self

from torchstray.report.finding import Location


class Verdict(StrEnum):
    """What limits a step."""

    LAUNCH = "launch-bound"
    TRANSFER = "transfer-bound"
    SYNC = "sync-bound"
    MEMORY = "memory-bound"
    COMPUTE = "compute-bound"


@dataclass(frozen=True)
class Counts:
    """The fields are the keys of a line in JSON. Only an average has fractions."""

    to_device: float = 0
    to_host: float = 0
    bytes: float = 0
    """Of the copies in both directions."""
    syncs: float = 0
    ops: float = 0
    flops: float = 0


@dataclass(frozen=True)
class Cost:
    counts: Counts
    seconds: dict[Verdict, float]
    """Estimated for each thing that can limit a step. Launches overlap with the kernels' own time."""


@dataclass(frozen=True)
class ProfiledLine:
    location: Location
    total: Counts
    step: Cost
    """In an average step of the steady state."""


@dataclass(frozen=True)
class Change:
    advice: str
    saving: float
    """The estimated share of the time that it saves."""
    location: Location | None = None


@dataclass(frozen=True, kw_only=True)
class Profile:
    card: str
    steps: int
    unit: str
    """What was measured once a step: "step", "call of Net", or "run" if nothing repeats."""
    steady_steps: int
    """How many steps the averages are of."""
    verdict: Verdict | None
    """None if the steps did nothing on the device."""
    seconds: float
    """Estimated, for one step."""
    step: Cost
    before: Counts
    """The set-up. It includes the first step, unless that is the only one."""
    after: Counts
    lines: tuple[ProfiledLine, ...]
    """In the order of the source."""
    changes: tuple[Change, ...]
    """The most helpful first."""
    assumptions: str
    """The figures behind the estimates."""
    job_seconds: float | None = None
    """Estimated for the whole job, with the iterations that a dry run cut."""
    scope: str = ""
    """Which process it is of, if several used the device."""

    def relocated(self, locate: Callable[[Location], Location]) -> Self:
        lines = (replace(line, location=locate(line.location)) for line in self.lines)
        changes = (replace(each, location=each.location and locate(each.location)) for each in self.changes)
        return replace(self, lines=tuple(lines), changes=tuple(changes))
