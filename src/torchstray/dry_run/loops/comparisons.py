"""Answers a comparison on a counter as the whole job would have, by the iteration that a cut loop is at."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from numbers import Integral, Real
from typing import Any

from torch import Tensor

from torchstray.compat.storage import disable_torch_function
from torchstray.dry_run.loops.counters import Counter, RunningLoop, Track
from torchstray.dry_run.loops.sites import ComparisonSite, CounterKind
from torchstray.state.values import has_real_values

OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "in": lambda item, items: item in items,
    "not in": lambda item, items: item not in items,
    "%==": lambda value, period: value % period[0] == period[1],
    "%!=": lambda value, period: value % period[0] != period[1],
}
_ORDERINGS = ("<", "<=", ">", ">=")
_NEGATED = ("!=", "not in", "%!=")
_MOST_MILESTONES = 1000


def as_number(value: object, *, of_any_tensor: bool = False) -> float | None:
    """A number of any library as Python's. A flag is none. Usually a tensor must hold a true integer."""
    if type(value) is int or type(value) is float:
        return value
    if isinstance(value, Tensor):
        with disable_torch_function():  # The program does not see it being read.
            is_plain = type(value) is Tensor and value.numel() == 1 and not value.is_meta
            is_wanted = is_plain and (
                of_any_tensor or (not value.is_floating_point() and has_real_values(value))
            )
            return as_number(value.item()) if is_wanted else None
    if isinstance(value, Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, Integral) else float(value)
    return None


class Comparison:
    """One comparison in the source, such as `step > warm_up`, `epoch in milestones` or `step % 100 == 0`."""

    def __init__(self, site: ComparisonSite, left: Counter | None, right: Counter | None) -> None:
        self.site = site
        self.counters = left, right
        self._compare = OPERATORS[site.operator]
        self._operands: list[Any] = [None, None]
        """As they last were, with their lags."""
        self._jumps = [0, 0]
        self._is_met = False
        self._guessed_in: tuple[int, int] | None = None

    @property
    def is_periodic(self) -> bool:
        return self.site.operator.startswith("%")

    @property
    def is_early_exit(self) -> bool:
        """Whether it leaves a loop for a reason that need never come, as early stopping does."""
        return self.site.is_exit and any(
            each and each.kind in (CounterKind.PATIENCE, CounterKind.LIMIT) for each in self.counters
        )

    def answer(self, left: Any, right: Any, loops: Sequence[RunningLoop]) -> bool | None:
        """None if the program's own answer stands."""
        operands = [as_number(left), self._plain(right)]
        if None in operands or any(isinstance(each, float) and not math.isfinite(each) for each in operands):
            return None
        natural = self._compare(*operands)
        for side, counter in enumerate(self.counters):
            if counter is not None and isinstance(operands[side], int | float):
                operands[side] = counter.observe(operands[side], loops)  # type: ignore[arg-type]
        before, self._operands = self._operands, operands
        if self.is_early_exit and not all(loop.is_at_last_stop for loop in loops):
            return None
        if self._has_run_out_of_patience(loops):
            answer = self._with(0, self._operands[1] + (self.site.operator in _ORDERINGS))
        elif self.site.operator not in _ORDERINGS and self._was_passed(before, loops):
            answer = self.site.operator not in _NEGATED
        else:
            answer = bool(self._compare(*operands))
        return None if answer == natural else answer

    def turning_points(self, counter: Counter, track: Track, after: int) -> Iterator[int]:
        """The iterations of a loop, later than `after`, at which the answer will change."""
        if None in self._operands:
            return
        side = self.counters.index(counter)
        now = track.predict(after)
        for value in self._values_to_meet(side, now, is_rising=track.rate > 0):
            iteration = math.ceil(track.iteration_at(value))
            candidates = (iteration, iteration + 1) if self.site.operator in _ORDERINGS else ()
            turned = (
                each for each in candidates if self._with(side, track.predict(each)) != self._with(side, now)
            )
            if (iteration := next(turned, after if candidates else iteration)) > after:
                yield iteration

    def _has_run_out_of_patience(self, loops: Sequence[RunningLoop]) -> bool:
        """In the last epoch, the count of those with no improvement is taken to have reached its limit."""
        counter, is_limit = self.counters[0], isinstance(self._operands[1], int) and self._operands[1] > 0
        is_last = bool(loops) and all(loop.is_at_last_stop for loop in loops)
        return is_last and is_limit and counter is not None and counter.kind is CounterKind.PATIENCE

    def _with(self, side: int, value: float) -> bool:
        return bool(self._compare(*(value if each == side else self._operands[each] for each in (0, 1))))

    def _plain(self, right: Any) -> Any:
        """The right side as numbers that we can keep, or None."""
        if self.is_periodic:
            period, remainder = map(as_number, right)
            return (
                (period, remainder) if period and remainder is not None and 0 <= remainder < period else None
            )
        if self.site.operator.endswith("in"):
            is_plain = (
                type(right) in (list, tuple, set, frozenset, dict, range) and len(right) <= _MOST_MILESTONES
            )
            return tuple(each for each in right if as_number(each) is not None) if is_plain else None
        return as_number(right)

    def _values_to_meet(self, side: int, after: float, *, is_rising: bool) -> Sequence[float]:
        other = self._operands[1 - side]
        if self.is_periodic:
            period, remainder = other
            ahead = (remainder - after) % period if is_rising else (after - remainder) % period
            return [after + (ahead or period) * (1 if is_rising else -1)]
        return other if isinstance(other, tuple) else [other]

    def _was_passed(self, before: list[Any], loops: Sequence[RunningLoop]) -> bool:
        """Whether the test would have been met in an iteration that was skipped since it was last asked."""
        if before != self._operands:
            self._is_met = False
        for side, counter in enumerate(self.counters):
            if counter is not None and self._jumps[side] != counter.jumps:
                self._jumps[side] = counter.jumps
                start = counter.before_jumps if before[side] is None else before[side]
                now = self._operands[side]
                values = self._values_to_meet(side, start, is_rising=now > start)
                self._is_met |= any(start < each <= now or now <= each < start for each in values)
        return self._is_met or (self.is_periodic and self._is_due_by_guess(loops))

    def _is_due_by_guess(self, loops: Sequence[RunningLoop]) -> bool:
        """A step count that was never tested before has no known rate. Its period comes once, when late."""
        counter, loop = self.counters[0], next((each for each in reversed(loops) if each.is_late), None)
        if counter is None or loop is None or counter.kind is not CounterKind.PROGRESS:
            return False
        if any(each.tracks[counter].samples for each in loops[loops.index(loop) :]):
            return False
        is_first, self._guessed_in = self._guessed_in != (id(loop), loop.index), (id(loop), loop.index)
        return is_first
