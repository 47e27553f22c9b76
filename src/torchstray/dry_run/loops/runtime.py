"""What rewritten code calls."""

import itertools
from functools import partial
from pathlib import PurePath
from types import GeneratorType
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.utils.data import get_worker_info

from torchstray.diagnose.containment import record_fault
from torchstray.dry_run.journal import Forced
from torchstray.dry_run.loops.best_so_far import BestSoFar
from torchstray.dry_run.loops.comparisons import OPERATORS, Comparison, as_number
from torchstray.dry_run.loops.counters import Counter
from torchstray.dry_run.loops.iterations import Iterations, site_of_call
from torchstray.dry_run.loops.library_loops import functions_to_rewrite
from torchstray.dry_run.loops.short_loop import Context, ShortLoop
from torchstray.dry_run.loops.sites import ComparisonSite, CounterKind, Improvement, LoopSite
from torchstray.dry_run.loops.sources import call_skippably, skippable
from torchstray.report.finding import Location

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
        if self._idle.get(site, 0) > _IDLE_EXECUTIONS or (context := self._active_context()) is None:
            return iterable
        loop_site = LoopSite(*site)
        if functions_to_rewrite(loop_site.file):
            loop_site = site_of_call(context, f"{loop_site.title} (in {PurePath(loop_site.file).name})")
        elif type(iterable) is range and not iterable and loop_site.location in context.plan.resumed_loops:
            # The checkpoint is of the last step. A real job would resume from an earlier one.
            iterable = range(
                iterable.stop - _RESUMED_ITERATIONS * iterable.step, iterable.stop, iterable.step
            )
        return Iterations(context, loop_site, iterable, partial(self._end, site))

    def over_generator(self, site: tuple[Any, ...], iterable: Any) -> Any:
        """For a loop whose body calls nothing. A generator may do the work, as a diffusion sampler's does."""
        return self.over(site, iterable) if type(iterable) is GeneratorType else iterable

    def repeat(self, site: tuple[Any, ...]) -> Any:
        """What a `while` loop iterates over."""
        return self.over(site, itertools.repeat(()))

    def passed_on(self, iterable: Any) -> Any:
        """What a loop that yields iterates over. It skips when the loop that takes its items is cut."""
        context = self._active_context()
        return skippable(iterable, context.note_source) if context else iterable

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Stands in for a call of `enumerate` or the like."""
        if context := self._active_context():
            return call_skippably(function, context.note_source, args, kwargs)
        return function(*args, **kwargs)

    def compare(self, site: tuple[Any, ...], left: Any, right: Any) -> Any:
        natural = OPERATORS[site[3]](left, right)
        if (context := self._active_context()) is None:
            return natural
        if (loops := context.activity.thread.loops) and loops[-1].is_dormant:
            return natural
        try:
            comparison = self._comparisons.get(site) or self._add_comparison(context, site)
            answer = comparison.answer(left, right, loops)
            where = comparison.site
            if answer is None or where.location in context.plan.unforced:
                return natural
            context.journal.add_once(Forced(where.location, where.title, where.end_line))
        except Exception as error:
            record_fault("following a counter", error)
            return natural
        return answer if isinstance(natural, bool) else ~natural  # A tensor stays one.

    def as_tested(self, test: tuple[str, int, str], value: Any) -> Any:
        """Stands in for a counter in arithmetic that relies on a test of it."""
        file, line, key = test
        counter, context = self._counters.get(key), self._active_context()
        if counter is None or not counter.lag or context is None or as_number(value) is None:
            return value
        return value if Location(file, line) in context.plan.unforced else value + counter.lag

    def __reduce__(self) -> tuple[Any, ...]:
        """A function that is pickled by value runs whole."""
        return Runtime, ()

    def _active_context(self) -> Context | None:
        return None if is_dynamo_compiling() or get_worker_info() else self._context

    def _end(self, site: tuple[Any, ...], loop: ShortLoop) -> None:
        self._idle[site] = 0 if loop.is_busy else self._idle.get(site, 0) + 1
        loop.end()

    def _add_comparison(self, context: Context, key: tuple[Any, ...]) -> Comparison | BestSoFar:
        site = ComparisonSite(*key)
        sides = site.left, site.right
        if site.improvement:
            return self._comparisons.setdefault(key, BestSoFar(site, Improvement(*site.improvement)))
        left, right = (
            side and self._counters.setdefault(side[0], Counter(CounterKind(side[1]))) for side in sides
        )
        comparison = self._comparisons[key] = Comparison(site, left, right)
        context.comparisons.append(comparison)
        return comparison
