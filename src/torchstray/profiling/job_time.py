"""Estimates the time of a whole job, from a run whose loops were cut short."""

from dataclasses import dataclass

from torchstray.devices.events import Loop, Observer
from torchstray.profiling.line_costs import LineCosts
from torchstray.profiling.roofline import duration_of
from torchstray.profiling.totals import NOTHING, Totals, total_of


@dataclass
class _Progress:
    after_first: Totals
    """The job's totals after the first iteration, which sets things up and so is not a usual one."""
    at_cut: Totals
    """The job's totals when the loop was cut. Later iterations were chosen for their rare branches."""
    usual_iterations: int = 0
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
        if (progress := self._loops.get(loop)) is None:
            self._loops[loop] = _Progress(now, now)
            return
        progress.iterations += 1
        if not loop.is_cut:
            progress.at_cut = now
            progress.usual_iterations += 1

    def on_loop_end(self, loop: Loop) -> None:
        progress = self._loops.pop(loop, None)
        if progress is None or not loop.is_cut:
            return
        if loop.total is None or not progress.usual_iterations:
            self._is_known = False
            return
        usual = progress.at_cut.minus(progress.after_first).per(progress.usual_iterations)
        self._skipped = self._skipped.plus(usual.times(max(loop.total - progress.iterations, 0)))

    def _totals(self) -> Totals:
        return total_of(self._line_costs.so_far()).plus(self._skipped)
