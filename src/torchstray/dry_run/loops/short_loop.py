"""One execution of a loop: it counts iterations, decides on the cut, and makes its sources skip."""

from dataclasses import dataclass, field

from torchstray.analysis.stack import Phase, current_phase
from torchstray.devices.events import Loop
from torchstray.devices.machine import Machine
from torchstray.diagnose.containment import contained
from torchstray.dry_run.job import Plan
from torchstray.dry_run.journal import Cut, Journal
from torchstray.dry_run.loops import patience
from torchstray.dry_run.loops.activity import Activity, Workload
from torchstray.dry_run.loops.clock import Clock
from torchstray.dry_run.loops.comparisons import Comparison
from torchstray.dry_run.loops.counters import Counter, Track
from torchstray.dry_run.loops.feeds import Feeds
from torchstray.dry_run.loops.patience import Work
from torchstray.dry_run.loops.sites import LoopSite
from torchstray.dry_run.loops.sources import Route, Source
from torchstray.dry_run.loops.stops import (
    TurningPoints,
    choose_stops,
    length_by,
    turning_points,
    with_new_thresholds,
)
from torchstray.dry_run.loops.whole import WholeLoops

_IDLE_STRIDE = 64
"""A loop that has done no work is looked at only so often."""
_MOST_ROUTES = 2


@dataclass
class Context:
    """What all the loops of a process share."""

    machine: Machine
    plan: Plan
    journal: Journal
    activity: Activity
    whole: WholeLoops
    clock: Clock = field(default_factory=Clock)
    comparisons: list[Comparison] = field(default_factory=list)
    steps_before_cut: dict[LoopSite, int] = field(default_factory=dict)
    """For each loop that has been cut: how many optimizer steps it had taken, the first time."""

    def note_source(self, source: Source) -> None:
        """Called before `source` gives its first item."""
        if loops := self.activity.thread.loops:
            loops[-1].feeds.note(source)


class ShortLoop:
    """For each iteration call `finish_iteration`, get the item, and call `begin_iteration`."""

    def __init__(self, context: Context, site: LoopSite, iterable: object = None) -> None:
        """`iterable` is asked for its length if no source knows it."""
        self.site = site
        self.index = -1
        """The number that the running iteration has in the real job."""
        self.ran = 0
        self.is_late = self.is_fetching = False
        self.workload = Workload(context.activity.calls, context.activity.calls, context.machine.operations)
        self.feeds = Feeds(iterable)
        self.tracks: dict[Counter, Track] = {}
        self._context = context
        self._event: Loop | None = None
        self._route: Route | None = None
        self._routes = 0
        self._work: Work | None = None
        self._start = self._second_start = context.clock.now()
        self._seconds_each = 0.0
        context.activity.thread.loops.append(self)

    @property
    def is_at_last_stop(self) -> bool:
        return self._route is not None and self.index >= self._route.stops[-1]

    @property
    def is_busy(self) -> bool:
        """Whether it has trained, loaded a batch or called a model."""
        work = self.workload
        return (
            work.has_loader or work.latest_training >= 0 or self._context.activity.calls > work.calls_at_start
        )

    @property
    def is_dormant(self) -> bool:
        """Whether it has long done nothing that could get it cut, so that its counters do not matter."""
        return self.ran > _IDLE_STRIDE and not (
            self.site.counts_steps or self.is_late or self.is_busy or self._work
        )

    def finish_iteration(self) -> None:
        self.is_fetching = True
        if self.ran and ((is_busy := self.is_busy) or not self.ran % _IDLE_STRIDE):
            with contained("shortening a loop"):
                if is_busy:
                    self._context.machine.report_iteration(self._reported())
                if self._route is None and self.ran > 1 and self._is_time_to_cut():
                    self._cut()
                elif self._route and self.is_late:
                    self._add_stops(self._route)
                following = self._route.at_or_after(self.index + 1) if self._route else self.index + 1
                self.feeds.lead_loaders(skipped=following - self.index - 1)
        if self.ran == 1:
            self._second_start = self._context.clock.now()

    def begin_iteration(self) -> bool:
        """False if the loop must be left, although it has more items."""
        self.is_fetching = False
        if not self.ran:
            self.feeds.close_list()
        if (route := self._route) is None:
            self.index += 1
        else:
            self.index = route.at_or_after(self.index + 1)
            self.is_late |= self.index >= route.start
            if self.index > route.stops[-1] and not self._goes_on():
                return False
        self.ran += 1
        self.workload.calls_at_iteration = self._context.activity.calls
        return True

    def end(self) -> None:
        loops = self._context.activity.thread.loops
        if self not in loops:
            return
        loops.remove(self)
        if event := self._event:
            if event.total and self._route and self.is_late and not self.is_fetching:  # It was left early.
                event.total = self.index + (self._context.activity.calls > self.workload.calls_at_iteration)
            with contained("shortening a loop"):
                self._context.machine.report_loop_end(event)
        if self._route:
            self._record(is_over=True)

    def _reported(self) -> Loop:
        self._event = self._event or Loop(self.site.location, self.feeds.total(self.index))
        return self._event

    def _is_time_to_cut(self) -> bool:
        total = self.feeds.total(self.index)
        if self.site.is_whole or self.feeds.are_distinct(self.index):
            return False
        if total is not None and total - self.index <= 2:
            return False
        if (work := self._kind_of_work()) is None:
            return False
        now, steps_before = self._context.clock.now(), self._context.steps_before_cut.get(self.site)
        self._work, self._seconds_each = work, (now - self._second_start) / (self.ran - 1)
        is_suspected = self.site.location in self._context.plan.patient_loops
        allowed = patience.patience_for(work, was_cut=steps_before is not None, is_suspected=is_suspected)
        if not allowed.is_spent(
            self.ran, now - self._start, total and self._seconds_each * (total - self.index - 1)
        ):
            return False
        if self._reported().wants_more and self.ran < patience.ITERATIONS_FOR_A_LEAK:
            return False
        if self._reported().is_search and self.ran < patience.ITERATIONS_FOR_A_SEARCH:
            return False
        is_worth_waiting = self._is_accumulating() and (steps_before is None or steps_before > 1)
        return not (is_worth_waiting and patience.waits_for_steps(now - self._start, self.ran))

    def _is_accumulating(self) -> bool:
        """Whether its steps are yet to come. Those for a loop over micro-batches come after it."""
        total = self.feeds.total(self.index)
        is_long = total is None or total > patience.MOST_ACCUMULATED or self.feeds.has_loader
        return self._work is Work.TRAINING and self.workload.steps < 2 and is_long

    def _kind_of_work(self) -> Work | None:
        workload = self.workload
        if workload.training_iterations > 1:
            return Work.TRAINING
        if workload.repeats_calls:
            if self._work in (Work.INFERENCE, Work.INSIDE_MODEL):
                return self._work
            return Work.INSIDE_MODEL if current_phase() is Phase.FORWARD else Work.INFERENCE
        if workload.has_loader:
            return Work.LOADING
        if not self.site.is_counted or workload.builds:  # No layer or weight must be left out.
            return None
        if self._context.machine.operations - workload.operations_at_start >= self.ran:
            return Work.ARITHMETIC
        return Work.WAITING if self.site.counts_steps and self._turning_points().thresholds else None

    def _turning_points(self) -> TurningPoints:
        return turning_points(self._context.comparisons, self.tracks, self.index)

    def _cut(self) -> None:
        points, total = self._turning_points(), self.feeds.total(self.index)
        start = self.index + 1 + self.feeds.fetched_ahead(self.index)
        # A loader that the body reads may have a batch ready in advance, so its last comes one later.
        is_first_cut = self.site not in self._context.steps_before_cut
        needs_two = (self.feeds.has_loader_in_body and is_first_cut) or (
            self._is_accumulating() and not self.workload.steps
        )
        self._route = Route(start, choose_stops(points, start, total, fewest=1 + needs_two))
        self._routes += 1
        self.feeds.follow(self._route, self.index)
        event = self._reported()
        event.total, event.is_cut = length_by(points, total), True
        self._context.steps_before_cut.setdefault(self.site, self.workload.steps)
        self._record(is_over=False)

    def _add_stops(self, route: Route) -> None:
        fetched = self.index
        for _ in range(self.feeds.fetched_ahead(self.index)):
            fetched = route.at_or_after(fetched + 1)
        route.stops = with_new_thresholds(route.stops, self._turning_points(), fetched)

    def _goes_on(self) -> bool:
        """The last stop was not the end: the loop is over an endless stream, or one that starts again."""
        total, event = self.feeds.total(self.index), self._reported()
        is_sourced = total is not None and total > self.index + 1
        if self._routes < _MOST_ROUTES and (is_sourced or self._turning_points().exits):
            self._cut()
            return True
        if event.total == self.index and not self.feeds.is_length(event.total):
            event.total = None
        self.is_fetching = True
        return False

    def _record(self, *, is_over: bool) -> None:
        site, total, is_training = self.site, self._reported().total, self._work is Work.TRAINING
        cut = Cut(site.location, site.title, is_training, self.ran, total, self._seconds_each, is_over)
        self._context.journal.add(cut)
