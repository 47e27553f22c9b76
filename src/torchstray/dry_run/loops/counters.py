"""What a counter would be, had no iteration been skipped.

The program's variable is never changed. When a loop skips, the counter gets a lag: the difference between the
value that its rate so far predicts, and the one that it has. A counter that comes from a `range` has none.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from torchstray.dry_run.loops.sites import CounterKind


class _Sample(NamedTuple):
    iteration: int
    value: float


class Track:
    """A counter's values in the first iterations of one loop."""

    def __init__(self, iteration: int, value: float) -> None:
        self.iteration = iteration
        """The latest in which the counter was seen."""
        self.samples = self.changes = 0
        self._first = self._second = self._last = _Sample(iteration, value)
        self._is_monotonic = True

    def add(self, iteration: int, value: float) -> None:
        self.samples += 1
        if change := value - self._last.value:
            self._is_monotonic &= change * (self._last.value - self._first.value) >= 0
            self.changes += 1
            self._last = _Sample(iteration, value)
            if self.changes == 1:
                self._second = self._last

    @property
    def rate(self) -> float:
        """How much it changes in an iteration, or 0 if that is not steady."""
        if not (self.changes and self._is_monotonic):
            return 0
        start = self._second if self.changes > 1 else self._first
        return (self._last.value - start.value) / (self._last.iteration - start.iteration)

    def predict(self, iteration: int) -> float:
        change = self.rate * (iteration - self._last.iteration)
        return self._last.value + (round(change) if isinstance(self._last.value, int) else change)

    def iteration_at(self, value: float) -> float:
        return self._last.iteration + (value - self._last.value) / self.rate


class RunningLoop(Protocol):
    index: int
    ran: int
    is_late: bool
    tracks: dict["Counter", Track]

    @property
    def is_at_last_stop(self) -> bool: ...


@dataclass(eq=False)
class Counter:
    kind: CounterKind
    actual: float | None = None
    lag: float = 0
    jumps: int = 0
    """How often a loop has skipped ahead under it."""
    before_jumps: float = 0
    """Its value before the first of them, or since it was last reset."""
    _direction: float = field(default=0, repr=False)

    def observe(self, actual: float, loops: Sequence[RunningLoop]) -> float:
        """Note the program's value, and give the one that a whole run would have."""
        previous = self.actual
        if previous is not None and (actual - previous) * self._direction < 0:  # It was reset.
            self.lag = self._direction = 0
        self.actual = actual
        for loop in loops:
            if (track := loop.tracks.get(self)) is None:
                loop.tracks[self] = Track(loop.index, actual + self.lag)
            elif track.iteration != loop.index:
                track.iteration = loop.index
                if not loop.is_late:
                    track.add(loop.index, actual + self.lag)
                elif self.rate_in(track):
                    self._jump(track, actual if previous is None else previous)
        return actual + self.lag

    def rate_in(self, track: Track) -> float:
        """A length that has grown once or twice may only be that of different batches."""
        return 0 if self.kind is CounterKind.SIZE and track.changes < 4 else track.rate

    def _jump(self, track: Track, previous: float) -> None:
        if not self._direction:
            self.before_jumps = previous
        self._direction = track.rate
        self.jumps += 1
        lag = track.predict(track.iteration) - (self.actual or 0)
        self.lag = max(self.lag, lag) if track.rate > 0 else min(self.lag, lag)
