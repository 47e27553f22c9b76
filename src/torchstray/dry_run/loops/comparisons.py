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


def as_number(value: object) -> float | None:
    """Python's or NumPy's number as Python's. A flag or a tensor is no counter."""
    if type(value) is int or type(value) is float:
        return value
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
        return self.site.is_exit and any(each and each.kind is CounterKind.PATIENCE for each in self.counters)

    def answer(self, left: Any, right: Any, loops: Sequence[RunningLoop]) -> bool | None:
        """None if the program's own answer stands."""
        operands = [as_number(left), self._plain(right)]
        if None in operands or any(isinstance(each, float) and not math.isfinite(each) for each in operands):
            return None
        for side, counter in enumerate(self.counters):
            if counter is not None and isinstance(operands[side], int | float):
                operands[side] = counter.observe(operands[side], loops)  # type: ignore[arg-type]
        before, self._operands = self._operands, operands
        if self.is_early_exit and not all(loop.is_at_last_stop for loop in loops):
            return None
        if self.site.operator not in _ORDERINGS and self._was_passed(before, loops):
            answer = self.site.operator not in _NEGATED
        else:
            answer = bool(self._compare(*operands))
        return None if answer == self._compare(left, right) else answer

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


class BestSoFar:
    """A comparison of a result with the best one yet. Made-up results need not get better, or worse."""

    def __init__(self, site: ComparisonSite) -> None:
        self.site = site
        self._answers: set[bool] = set()

    def answer(self, left: Any, right: Any, loops: Sequence[RunningLoop]) -> bool | None:
        numbers = _as_result(left), _as_result(right)
        if None in numbers:
            return None
        compare = OPERATORS[self.site.operator]
        answer = natural = bool(compare(*numbers))
        if not self._answers and numbers == (0, 0):  # A real accuracy would beat the 0 that `best` starts at.
            answer = compare(0, 1) if self.site.left else compare(1, 0)
        elif self._answers == {answer} and loops and loops[0].is_at_last_stop and not self.site.is_exit:
            answer = not answer
        self._answers.add(answer)
        return None if answer == natural else answer


def _as_result(value: object) -> float | None:
    """An accuracy is often left in a tensor. The program does not see it being read."""
    with disable_torch_function():
        return as_number(value.item() if isinstance(value, Tensor) and value.numel() == 1 else value)
