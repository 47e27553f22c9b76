"""What rewritten code calls."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, Self

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils.data import get_worker_info

from torchstray.diagnose.containment import record_fault
from torchstray.dry_run.journal import Forced
from torchstray.dry_run.loops.comparisons import OPERATORS, BestSoFar, Comparison
from torchstray.dry_run.loops.counters import Counter
from torchstray.dry_run.loops.short_loop import Context, ShortLoop
from torchstray.dry_run.loops.sites import ComparisonSite, CounterKind, LoopSite
from torchstray.dry_run.loops.sources import Source, call_skippably, length_of, skippable

_NEVER_CUT = (str, bytes, dict, set, frozenset, type({}.items()), type({}.keys()), type({}.values()))
_MOST_DISTINCT = 32
"""A list this short may hold things that each get their own treatment, such as models or names."""
_IDLE_EXECUTIONS = 100
"""A loop that has ended so often with no call of a model is left alone from then on, for speed."""
_RESUMED_ITERATIONS = 2


class Runtime:
    """With no context, every loop and comparison is Python's own."""

    def __init__(self, context: Context | None = None) -> None:
        self._context = context
        self._idle: dict[tuple[Any, ...], int] = {}
        self._counters: dict[str, Counter] = {}
        self._comparisons: dict[tuple[Any, ...], Comparison | BestSoFar] = {}

    def over(self, site: tuple[Any, ...], iterable: Any) -> Any:
        """What `for ... in iterable` iterates over."""
        if (context := self._context) is None or is_dynamo_compiling() or self._is_left_alone(site, iterable):
            return iterable
        loop_site = LoopSite(*site)
        if type(iterable) is range and not iterable and loop_site.location in context.plan.resumed_loops:
            # The checkpoint is of the last step. A real job would resume from an earlier one.
            iterable = range(
                iterable.stop - _RESUMED_ITERATIONS * iterable.step, iterable.stop, iterable.step
            )
        items = iter(skippable(iterable, self._notify))
        return _Iterations(
            items, ShortLoop(context, loop_site, lambda: length_of(iterable)), context, self._idle
        )

    def repeat(self, site: tuple[Any, ...]) -> Any:
        """What a `while` loop iterates over."""
        return self.over(site, itertools.repeat(()))

    def passed_on(self, iterable: Any) -> Any:
        """What a loop that yields iterates over. It skips when the loop that takes its items is cut."""
        return skippable(iterable, self._notify) if self._is_active() else iterable

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Stands in for a call of `enumerate` or the like."""
        if self._is_active():
            return call_skippably(function, self._notify, args, kwargs)
        return function(*args, **kwargs)

    def compare(self, site: tuple[Any, ...], left: Any, right: Any) -> Any:
        natural = OPERATORS[site[3]](left, right)
        if (context := self._context) is None or is_dynamo_compiling() or isinstance(natural, Tensor):
            return natural
        try:
            comparison = self._comparisons.get(site) or self._add_comparison(context, site)
            answer = comparison.answer(left, right, context.activity.thread.loops)
            if answer is None or answer == natural or comparison.site.location in context.plan.unforced:
                return natural
            context.journal.add_once(Forced(comparison.site.location, comparison.site.title))
        except Exception as error:
            record_fault("following a counter", error)
            return natural
        return answer

    def __reduce__(self) -> tuple[Any, ...]:
        """A function that is pickled by value runs whole."""
        return Runtime, ()

    def _is_active(self) -> bool:
        return self._context is not None and not is_dynamo_compiling() and get_worker_info() is None

    def _is_left_alone(self, site: tuple[Any, ...], iterable: Any) -> bool:
        kind = type(iterable)
        if kind in _NEVER_CUT or self._idle.get(site, 0) > _IDLE_EXECUTIONS or get_worker_info() is not None:
            return True
        if kind in (list, tuple) and len(iterable) <= _MOST_DISTINCT:
            return not (iterable and isinstance(iterable[0], Tensor | Mapping | int | float))
        return False

    def _notify(self, source: Source) -> None:
        if self._context is not None and (loops := self._context.activity.thread.loops):
            loops[-1].note_source(source)

    def _add_comparison(self, context: Context, key: tuple[Any, ...]) -> Comparison | BestSoFar:
        site = ComparisonSite(*key)
        sides = site.left, site.right
        if any(side and side[1] == CounterKind.BEST for side in sides):
            return self._comparisons.setdefault(key, BestSoFar(site))
        left, right = (
            side and self._counters.setdefault(side[0], Counter(CounterKind(side[1]))) for side in sides
        )
        comparison = self._comparisons[key] = Comparison(site, left, right)
        context.comparisons.append(comparison)
        return comparison


class _Iterations:
    """The iterator of a `for` statement. Python drops it when the loop is left, in whatever way."""

    def __init__(
        self, items: Iterator[Any], loop: ShortLoop, context: Context, idle: dict[tuple[Any, ...], int]
    ) -> None:
        self._items, self._loop, self._activity, self._idle = items, loop, context.activity, idle

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        loop, loops = self._loop, self._activity.thread.loops
        while (
            loops and loops[-1] is not loop and loop in loops
        ):  # Passes over loaders that outlive an iteration.
            loops[-1].end()
        loop.finish_iteration()
        item = next(self._items)
        if not loop.begin_iteration():
            raise StopIteration
        return item

    def __del__(self) -> None:
        loop = self._loop
        self._idle[loop.site] = 0 if loop.is_busy else self._idle.get(loop.site, 0) + 1
        loop.end()
