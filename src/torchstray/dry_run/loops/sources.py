"""Iterators that can skip, and how to put them inside what a loop iterates over."""

import itertools
import operator
import sys
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

Notify = Callable[["Source"], None]

_COLLECTIONS: tuple[type, ...] = (
    list,
    tuple,
    str,
    set,
    dict,
    *(type(view({})) for view in (dict.items, dict.keys, dict.values)),
)
_ITERATORS = tuple(type(each) for each in (iter(range(0)), iter([]), reversed([]), reversed(())))
_CHEAP_TO_SKIP = (*_COLLECTIONS, *_ITERATORS, Tensor)
_MOST_DISTINCT = 32


@dataclass
class Route:
    """The iterations of a cut loop: all before `start`, and from there only the `stops`."""

    start: int
    stops: tuple[int, ...]

    def at_or_after(self, index: int) -> int:
        if index < self.start or index > self.stops[-1]:
            return index
        return self.stops[bisect_left(self.stops, index)]


class Source:
    """Something that gives a loop its items, and can leave some out."""

    def __init__(self, total: int | None) -> None:
        self.total = total
        self.position = 0
        """The index of the item that would come next."""
        self.is_distinct = False
        """Whether its few items may each get their own treatment, as models or names do."""
        self._route: Route | None = None
        self._base = 0

    def follow(self, route: Route, base: int) -> None:
        """Give only the items of `route`, whose index 0 is this source's item `base`."""
        self._route, self._base = route, base

    def wanted(self) -> int:
        """The index of the item to give next."""
        if self._route is None:
            return self.position
        return self._base + self._route.at_or_after(self.position - self._base)


class Items(Source):
    """Iterates over a range, a list or another iterable whose items cost nothing to pass over."""

    def __init__(self, items: Iterable[Any], notify: Notify, total: int | None = None) -> None:
        self._items = iter(items)
        super().__init__(total)
        self._notify = notify

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if not self.position:
            self._notify(self)
        elif self._route is not None and (skipped := self.wanted() - self.position):
            self._skip(skipped)
            self.position += skipped
        self.position += 1
        return next(self._items)

    def _skip(self, count: int) -> None:
        next(itertools.islice(self._items, count, count), None)


class Numbers(Items):
    """Iterates over a range. With `is_endless`, its end is only there because a range needs one."""

    def __init__(self, numbers: range, notify: Notify, *, is_endless: bool = False) -> None:
        super().__init__(numbers, notify, None if is_endless else length_of(numbers))
        self._numbers = numbers

    def _skip(self, count: int) -> None:
        self._items = iter(self._numbers[self.position + count :])


def counting(start: int, notify: Notify, step: int = 1) -> Numbers:
    return Numbers(range(start, sys.maxsize if step > 0 else -sys.maxsize, step), notify, is_endless=True)


def skippable(iterable: Any, notify: Notify) -> Any:
    """Give the same items as `iterable`, through a source if it is of a kind that can skip."""
    kind = type(iterable)
    if kind is range:
        return Numbers(iterable, notify)
    if kind in _CHEAP_TO_SKIP or (kind.__name__, kind.__module__) == ("ndarray", "numpy"):
        items = iter(iterable)
        source = Items(items, notify, length_of(iterable) or operator.length_hint(items))
        if kind in _COLLECTIONS and 0 < len(iterable) <= _MOST_DISTINCT:
            source.is_distinct = not isinstance(next(iter(iterable)), Tensor | Mapping | int | float)
        return source
    if any(each.__name__ == "tqdm" for each in kind.__mro__):
        inner = vars(iterable).get("iterable")
        if type(inner) is range or type(inner) in _CHEAP_TO_SKIP:
            iterable.iterable = _Again(inner, notify)
    return iterable


class _Again:
    """What a progress bar holds in place of its iterable. The program may loop over the bar many times."""

    def __init__(self, iterable: Any, notify: Notify) -> None:
        self._iterable, self._notify = iterable, notify

    def __iter__(self) -> Any:
        return iter(skippable(self._iterable, self._notify))

    def __len__(self) -> int:
        return len(self._iterable)

    def __reversed__(self) -> Any:
        return reversed(self._iterable)


def call_skippably(function: Any, notify: Notify, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call `enumerate`, `zip`, `islice` or `count`, so that what it counts can skip along with a loop."""
    match args:
        case [iterable, *rest] if function is enumerate and len(rest) + len(kwargs) <= 1:
            start = rest[0] if rest else kwargs.get("start", 0)
            if type(start) is int:
                return _enumerated(skippable(iterable, notify), counting(start, notify))
        case _ if function is zip:
            return zip(*(skippable(each, notify) for each in args), **kwargs)  # noqa: B905
        case [iterable, int(stop)] if function is itertools.islice and stop >= 0:
            pairs = zip(Numbers(range(stop), notify), skippable(iterable, notify), strict=False)
            return map(operator.itemgetter(1), pairs)
        case [] | [int()] if function is itertools.count and not kwargs:
            return counting(args[0] if args else 0, notify)
    return function(*args, **kwargs)


def _enumerated(iterable: Iterable[Any], numbers: Numbers) -> Iterator[tuple[int, Any]]:
    """`map`, unlike `zip`, does not keep its last result, and with it a batch, alive."""
    return map(lambda item, number: (number, item), iterable, numbers)


def length_of(sized: Any) -> int | None:
    with suppress(Exception):  # It has none, or one that is too large, or the program's `__len__` fails.
        return len(sized)
    return None
