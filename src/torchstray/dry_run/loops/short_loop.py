"""One execution of a loop: it counts iterations, decides on the cut, and makes its sources skip."""

from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import NamedTuple

from torchstray.analysis.stack import Phase, current_phase
from torchstray.devices.events import Loop
from torchstray.devices.machine import Machine
from torchstray.diagnose.containment import contained
from torchstray.dry_run.job import Plan
from torchstray.dry_run.journal import Cut, Journal
from torchstray.dry_run.loops import patience
from torchstray.dry_run.loops.activity import Activity
from torchstray.dry_run.loops.comparisons import Comparison
from torchstray.dry_run.loops.counters import Counter, Track
from torchstray.dry_run.loops.patience import Work
from torchstray.dry_run.loops.sites import CounterKind, LoopSite
from torchstray.dry_run.loops.sources import Route, Source
from torchstray.dry_run.loops.stops import TurningPoints, choose_stops, length_by, turning_points
from torchstray.dry_run.loops.whole import WholeLoops

_IDLE_STRIDE = 64
"""A loop that has done no work is looked at only so often."""
_MOST_ACCUMULATED = 128
_MOST_ROUTES = 2


@dataclass
class Context:
    """What all the loops of a process share."""

    machine: Machine
    plan: Plan
    journal: Journal
    activity: Activity
    whole: WholeLoops
    comparisons: list[Comparison] = field(default_factory=list)
    cut_sites: set[LoopSite] = field(default_factory=set)


class _Feed(NamedTuple):
    """How a source feeds a loop."""

    base: int
    """Its position when the loop began."""
    ahead: int = 0
    """How many items something between the two has fetched in advance."""


class ShortLoop:
    """For each iteration call `finish_iteration`, get the item, and call `begin_iteration`."""

    def __init__(
        self, context: Context, site: LoopSite, length: Callable[[], int | None] = lambda: None
    ) -> None:
        """`length` is asked only if no source knows how many iterations there are."""
        self.site = site
        self.index = -1
        """The number that the running iteration has in the real job."""
        self.ran = self.steps = 0
        self.is_late = self.is_fetching = self.is_over = self.repeats_calls = False
        self.calls_at_start = self.calls_at_iteration = context.activity.calls
        self.tracks: dict[Counter, Track] = {}
        self._context, self._length = context, length
        self._event = Loop(site.location, None)
        self._feeds: dict[Source, _Feed] = {}
        self._loaders: dict[Source, int] = {}
        """Those that the body takes batches from, with their positions as this iteration began to."""
        self._route: Route | None = None
        self._routes = self._trained = 0
        self._trained_in = -1
        self._has_loader = self._was_reported = False
        self._work: Work | None = None
        self._operations = context.machine.operations
        self._start = self._second_start = monotonic()
        self._seconds_each = 0.0
        context.activity.thread.loops.append(self)

    @property
    def is_at_last_stop(self) -> bool:
        return self._route is not None and self.index >= self._route.stops[-1]

    @property
    def is_busy(self) -> bool:
        """Whether it has trained, loaded a batch or called a model."""
        return self._has_loader or bool(self._trained) or self._context.activity.calls > self.calls_at_start

    def note_training(self) -> None:
        self._trained += self._trained_in != self.index
        self._trained_in = self.index

    def note_source(self, source: Source, *, is_loader: bool = False) -> None:
        """Called before `source` gives an item, while this is the innermost loop."""
        self._has_loader |= is_loader
        if not self.is_fetching:
            if is_loader:
                self._loaders.setdefault(source, source.position)
        elif not self.ran:
            self._feeds.setdefault(source, _Feed(source.position))

    def finish_iteration(self) -> None:
        self.is_fetching = True
        is_busy = self.is_busy
        if self.ran and (is_busy or not self.ran % _IDLE_STRIDE):
            with contained("shortening a loop"):
                if is_busy:
                    self._report_iteration()
                if self._route is None and self.ran > 1 and self._is_time_to_cut():
                    self._cut()
                self._lead_loaders()
        if self.ran == 1:
            self._second_start = monotonic()

    def begin_iteration(self) -> bool:
        """False if the loop must be left, although it has more items."""
        self.is_fetching = False
        if not self.ran:
            self._feeds = {
                each: _Feed(base, each.position - base - 1) for each, (base, _) in self._feeds.items()
            }
        if (route := self._route) is None:
            self.index += 1
        else:
            self.index = route.at_or_after(self.index + 1)
            self.is_late |= self.index >= route.start
            if self.index > route.stops[-1] and not self._goes_on():
                return False
        self.ran += 1
        self.calls_at_iteration = self._context.activity.calls
        return True

    def end(self) -> None:
        if self.is_over:
            return
        self.is_over = True
        loops = self._context.activity.thread.loops
        if self in loops:
            loops.remove(self)
        if self._was_reported:
            with contained("shortening a loop"):
                self._event.total = self._event.total or (None if self._routes else self._total())
                self._context.machine.report_loop_end(self._event)
        if self._routes:
            self._record()
        self._feeds, self._loaders = {}, {}  # A DataLoader's workers live as long as its source.

    def _report_iteration(self) -> None:
        if not self._was_reported:
            self._event.total = self._total()
        self._was_reported = True
        self._context.machine.report_iteration(self._event)

    def _is_time_to_cut(self) -> bool:
        plan, total = self._context.plan, self._total()
        if self.site.is_whole or (total is not None and total - self.index <= 2):
            return False
        seconds = monotonic() - self._start
        self._seconds_each = (monotonic() - self._second_start) / (self.ran - 1)
        if (work := self._kind_of_work()) is None:
            return False
        was_cut = self.site in self._context.cut_sites
        allowed = patience.patience_for(work, was_cut=was_cut)
        if self.site.location in plan.patient_loops:
            allowed = patience.AFTER_A_FAILURE
        self._work = work
        if not allowed.is_spent(
            seconds, None if total is None else self._seconds_each * (total - self.index - 1)
        ):
            return False
        if self._event.wants_more and self.ran < patience.ITERATIONS_FOR_A_LEAK:
            return False
        may_accumulate = (
            work is Work.TRAINING and self.steps < 2 and (total is None or total > _MOST_ACCUMULATED)
        )
        return (
            was_cut
            or not may_accumulate
            or seconds > patience.SECONDS_FOR_TWO_STEPS
            or self.ran > 2 * _MOST_ACCUMULATED
        )

    def _kind_of_work(self) -> Work | None:
        if self._trained:
            return Work.TRAINING if self._trained > 1 else None
        if self.repeats_calls:
            if self._work in (Work.INFERENCE, Work.INSIDE_MODEL):
                return self._work
            return Work.INSIDE_MODEL if current_phase() is Phase.FORWARD else Work.INFERENCE
        if self._has_loader:
            return Work.LOADING
        if self._context.machine.operations - self._operations >= self.ran:
            return Work.ARITHMETIC
        counts_steps = any(counter.kind is CounterKind.PROGRESS for counter in self.tracks)
        return Work.WAITING if counts_steps and self._turning_points().thresholds else None

    def _steady_feeds(self) -> dict[Source, _Feed]:
        """The sources that have given one item for each iteration."""
        taken = self.index + 1
        return {each: feed for each, feed in self._feeds.items() if each.position == sum(feed) + taken}

    def _total(self) -> int | None:
        totals = [
            each.total - feed.base for each, feed in self._steady_feeds().items() if each.total is not None
        ]
        if totals := [total for total in totals if total > self.index]:
            return min(totals)
        if self.ran == 1 or not self._was_reported:
            return self._length()
        return self._event.total if (self._event.total or 0) > self.index else None

    def _turning_points(self) -> TurningPoints:
        return turning_points(self._context.comparisons, self.tracks, self.index)

    def _cut(self) -> None:
        feeds, points, total = self._steady_feeds(), self._turning_points(), self._total()
        start = self.index + 1 + max((feed.ahead for feed in feeds.values()), default=0)
        needs_two = bool(self._loaders) or (
            self._work is Work.TRAINING
            and not self.steps
            and (total or _MOST_ACCUMULATED) >= _MOST_ACCUMULATED
        )
        self._route = Route(start, choose_stops(points, start, total, fewest=1 + needs_two))
        self._routes += 1
        for source, feed in feeds.items():
            source.follow(self._route, feed.base)
        self._event.total, self._event.is_cut = length_by(points, total), True
        self._context.cut_sites.add(self.site)
        self._record()

    def _goes_on(self) -> bool:
        """The last stop was not the end: the loop is over an endless stream, or one that starts again."""
        self._event.total = self._event.total if self._event.total != self.index else None
        if self._routes < _MOST_ROUTES and (self._total() or self._turning_points().exits):
            self._cut()
            return True
        return False

    def _lead_loaders(self) -> None:
        """A loader that the body takes batches from skips as many as the skipped iterations would take."""
        if self._route and (skipped := self._route.at_or_after(self.index + 1) - self.index - 1):
            for source, position in self._loaders.items():
                if source.total:
                    wanted = min(source.position + (source.position - position) * skipped, source.total - 1)
                    source.follow(Route(source.position, (wanted,)), 0)
        self._loaders = {}

    def _record(self) -> None:
        site, total = self.site, self._event.total
        self._context.journal.add(
            Cut(
                site.location,
                site.title,
                self._work is Work.TRAINING,
                self.ran,
                total,
                self._seconds_each,
                self.is_over,
            )
        )
