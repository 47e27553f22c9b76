"""The sources that one loop takes its items from, through whatever wrappers."""

from functools import cached_property
from typing import NamedTuple

from torchstray.dry_run.loops.sources import Route, Source, length_of


class _Feed(NamedTuple):
    base: int
    """The source's position when the loop began."""
    ahead: int = 0
    """How many items something between the two has fetched in advance."""


class Feeds:
    """An `index` is that of the loop's latest iteration."""

    def __init__(self, iterable: object) -> None:
        self.has_loader = False
        """Whether a DataLoader gives the items."""
        self._iterable = iterable
        self._is_open = True
        self._feeds: dict[Source, _Feed] = {}
        self._following: list[_Feed] = []
        self._in_body: dict[Source, int] = {}
        """The loaders that this iteration has called `next` on, each with the index of its first batch."""

    def note(self, source: Source) -> None:
        """Called before `source` gives an item. Those that give one for the first iteration may be feeds."""
        if self._is_open:
            self._feeds.setdefault(source, _Feed(source.position))

    def note_in_body(self, loader: Source) -> None:
        self._in_body.setdefault(loader, loader.wanted())

    def close_list(self) -> None:
        """Called when the first item has arrived."""
        self._is_open = False
        self._feeds = {each: _Feed(base, each.position - base - 1) for each, (base, _) in self._feeds.items()}

    @property
    def has_loader_in_body(self) -> bool:
        return any(each.total and each.position < each.total for each in self._in_body)

    def are_distinct(self, index: int) -> bool:
        """Whether the items are a few things that may each get their own treatment."""
        return any(each.is_distinct for each in self._steady(index))

    def total(self, index: int) -> int | None:
        """How many items there are, as far as is known."""
        totals = [each.total - feed.base for each, feed in self._steady(index).items() if each.total]
        totals = [total for total in totals or [self._length or 0] if total > index]
        return min(totals, default=None)

    def is_length(self, total: int | None) -> bool:
        """Whether the iterable itself says so. A source may be only one round of an endless stream."""
        return total == self._length

    def fetched_ahead(self, index: int) -> int:
        return max((feed.ahead for feed in self._following or self._steady(index).values()), default=0)

    def follow(self, route: Route, index: int) -> None:
        self._following = list(self._steady(index).values())
        for source, feed in self._steady(index).items():
            source.follow(route, feed.base)

    def lead_loaders(self, skipped: int) -> None:
        """Called after each iteration. Its loaders skip as many batches as the skipped ones would take."""
        for loader, first in self._in_body.items():
            if skipped and loader.total:
                wanted = min(loader.position + (loader.position - first) * skipped, loader.total - 1)
                loader.follow(Route(loader.position, (wanted,)), 0)
        self._in_body = {}

    @cached_property
    def _length(self) -> int | None:
        return length_of(self._iterable)

    def _steady(self, index: int) -> dict[Source, _Feed]:
        """The sources that have given one item for each iteration."""
        return {each: feed for each, feed in self._feeds.items() if each.position == sum(feed) + index + 1}
