"""Chooses the iterations that a cut loop still runs: where a test on a counter turns, and the last."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from torchstray.dry_run.loops.comparisons import Comparison
from torchstray.dry_run.loops.counters import Counter, Track

_MOST_THRESHOLDS = 5


@dataclass
class TurningPoints:
    """The iterations ahead at which the loop's tests change their answers."""

    thresholds: set[int] = field(default_factory=set)
    periods: set[int] = field(default_factory=set)
    exits: set[int] = field(default_factory=set)
    early_exits: set[int] = field(default_factory=set)

    def __bool__(self) -> bool:
        return any(vars(self).values())


def turning_points(
    comparisons: Iterable[Comparison], tracks: Mapping[Counter, Track], after: int
) -> TurningPoints:
    points = TurningPoints()
    for comparison in comparisons:
        if comparison.is_periodic:
            found = points.periods
        elif comparison.site.is_exit:
            found = points.early_exits if comparison.is_early_exit else points.exits
        else:
            found = points.thresholds
        for counter in comparison.counters:
            if counter in tracks and counter is not None and counter.rate_in(tracks[counter]):
                found.update(comparison.turning_points(counter, tracks[counter], after))
    return points


def with_new_thresholds(stops: tuple[int, ...], points: TurningPoints, after: int) -> tuple[int, ...]:
    """A test that an `elif` kept from running shows only when the one before it has turned."""
    new = sorted(each for each in points.thresholds if after < each < stops[-1] and each not in stops)
    return tuple(sorted({*stops, *new[:1]})) if len(stops) <= _MOST_THRESHOLDS + 1 else stops


def length_by(points: TurningPoints, total: int | None) -> int | None:
    """How many iterations the real loop has, given the `total` of what it iterates over."""
    ends = [*points.exits, *([] if total is None else [total])]
    return min(ends, default=None)


def choose_stops(points: TurningPoints, start: int, total: int | None, *, fewest: int) -> tuple[int, ...]:
    """At least `fewest` iterations from `start` on, if the loop has so many."""
    exit_at = min(points.exits or (points.early_exits if total is None else ()), default=None)
    if exit_at is not None and (total is None or exit_at < total):
        last, fewest = exit_at, max(fewest, 2)  # The test may come first, so that its iteration does nothing.
    elif total is not None:
        last = total - 1
    else:
        last = max([*points.thresholds, *points.periods, start + fewest - 1])
    thresholds = sorted(each for each in points.thresholds if start <= each < last)
    if len(thresholds) > _MOST_THRESHOLDS:
        spacing = (len(thresholds) - 1) / (_MOST_THRESHOLDS - 1)
        thresholds = [thresholds[round(number * spacing)] for number in range(_MOST_THRESHOLDS)]
    return tuple(sorted({*thresholds, *range(max(last - fewest + 1, start), last + 1)})) or (start,)
