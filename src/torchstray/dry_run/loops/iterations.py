"""The iterator that a shortened loop runs over."""

from collections.abc import Callable
from typing import Any, Self

from torchstray.analysis.stack import user_location
from torchstray.dry_run.loops.short_loop import Context, ShortLoop
from torchstray.dry_run.loops.sites import LoopSite
from torchstray.dry_run.loops.sources import skippable


class Iterations:
    """Gives the items of `iterable` that are to run. Python drops it however the loop is left."""

    def __init__(
        self,
        context: Context,
        site: LoopSite,
        iterable: Any,
        on_end: Callable[[ShortLoop], None] | None = None,
    ) -> None:
        self._on_end = None
        self._items = iter(skippable(iterable, context.note_source))
        self._loops = context.activity.thread.loops
        self.loop = ShortLoop(context, site, iterable)
        self._on_end = on_end or ShortLoop.end

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        loop, loops = self.loop, self._loops
        while loops and loops[-1] is not loop and loop in loops:
            loops[-1].end()  # A pass over a loader that goes on in this loop's next iteration.
        loop.finish_iteration()
        try:
            item = next(self._items)
        except BaseException:
            loop.end()  # A traceback may keep this iterator alive.
            raise
        if not loop.begin_iteration():
            raise StopIteration
        return item

    def __del__(self) -> None:
        if self._on_end is not None:
            self._on_end(self.loop)


def site_of_call(context: Context, title: str) -> LoopSite:
    """A library's loop is known by the user's line that called it, where a comment can keep it whole."""
    place = user_location()
    file, line = (place.file, place.line) if place else ("", 0)
    return LoopSite(file, line, title, context.whole.include(file, [line]))
