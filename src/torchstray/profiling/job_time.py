"""Estimates the time of a whole job, from a run whose loops were cut short."""

from dataclasses import dataclass

from torchstray.devices.events import Loop, Observer
from torchstray.profiling.line_costs import LineCosts
from torchstray.profiling.roofline import duration_of
from torchstray.profiling.totals import NOTHING, Totals, total_of


@dataclass
class _Progress:
    """The job's totals at the ends of some of a loop's iterations."""

    first: Totals
    before_last: Totals
    last: Totals
    iterations: int = 1


class JobTime(Observer):
    def __init__(self, line_costs: LineCosts) -> None:
        self._line_costs = line_costs
        self._loops: dict[Loop, _Progress] = {}
        self._skipped = NOTHING
        self._is_known = True

    def seconds(self) -> float | None:
        """None if no loop was cut, or if the length of one that was is unknown."""
        return duration_of(self._totals()) if self._is_known and any(self._skipped) else None

    def on_iteration(self, loop: Loop) -> None:
        now = self._totals()
        if progress := self._loops.get(loop):
            progress.before_last, progress.last = progress.last, now
            progress.iterations += 1
        else:
            self._loops[loop] = _Progress(now, now, now)

    def on_loop_end(self, loop: Loop) -> None:
        """The first iteration sets things up, and the last of a cut loop takes its rare branches."""
        progress = self._loops.pop(loop, None)
        if progress is None or not loop.is_cut:
            return
        if loop.total is None or progress.iterations < 2:
            self._is_known = False
            return
        end = progress.before_last if progress.iterations > 2 else progress.last
        usual = end.minus(progress.first).per(max(progress.iterations - 2, 1))
        self._skipped = self._skipped.plus(usual.times(max(loop.total - progress.iterations, 0)))

    def _totals(self) -> Totals:
        return total_of(self._line_costs.so_far()).plus(self._skipped)
