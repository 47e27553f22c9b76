"""The rule `memory-leak`: memory that grows with each iteration, projected over those that did not run."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import torch

from torchstray.devices.cards import title_of
from torchstray.devices.cuda.memory.gpu import GpuMemory
from torchstray.devices.cuda.memory.history import Allocation
from torchstray.devices.cuda.memory.tracker import MemoryTracker
from torchstray.devices.events import Loop
from torchstray.diagnose.findings import finding_at
from torchstray.diagnose.memory.keepers import Keeper, find_keeper
from torchstray.diagnose.memory.out_of_memory import FailedAllocation
from torchstray.report.finding import Finding, Location, Severity
from torchstray.report.quantities import size
from torchstray.rules import Rule

_MOST_MARKS = 256
_STRETCHES = 3
"""Memory must grow in each of so many stretches of the iterations."""
_STEADY = 0.75
"""The least growth in the last stretch, as a share of that in the one before. A cache's growth slows."""
_LONGEST_UNKNOWN_LOOP = 100_000


class _Mark(NamedTuple):
    """A GPU at the end of an iteration."""

    allocations: int
    level: int
    peak: int
    """Of the iteration. Like `level`, it includes `skipped`."""
    skipped: int
    """The bytes that the skipped iterations of inner loops would have left."""
    is_late: bool
    """Whether the loop had been cut. Such iterations are chosen for their rare branches."""


@dataclass
class _Progress:
    first_step: int
    iterations: int = 0
    marks: dict[GpuMemory, deque[_Mark]] = field(default_factory=dict)
    peaks: dict[GpuMemory, int] = field(default_factory=dict)
    """Of the running iteration."""


@dataclass(frozen=True)
class Leak:
    growth: int
    unit: str
    runs_out_at: int
    total: int | None
    keeper: Keeper | None
    made_at: Location | None


class Leaks:
    def __init__(self, tracker: MemoryTracker) -> None:
        self.found: dict[torch.device, Leak] = {}
        self.most_skipped: dict[torch.device, int] = {}
        """The most that the skipped iterations of a loop would have left, where that fits."""
        self.steps = 0
        self._tracker = tracker
        self._training = Loop(None, None)
        """Its iterations are the optimizer's steps, for runs in which nobody tells us of loops."""
        self._loops: dict[Loop, _Progress] = {}
        self._skipped: dict[Allocation, int] = {}
        """What a loop's skipped iterations would have left. It lasts as long as this leftover of theirs."""

    def note_step(self) -> None:
        self.steps += 1
        self.note_iteration(self._training)

    def note_iteration(self, loop: Loop) -> None:
        progress = self._loops.setdefault(loop, _Progress(self.steps))
        progress.iterations += 1
        loop.wants_more = False
        for gpu in self._tracker.gpus.values():
            if gpu.history.count:
                marks = progress.marks.setdefault(gpu, deque(maxlen=_MOST_MARKS))
                marks.append(self._mark(gpu, progress, loop.is_cut))
                if len(marks) > 1 and (growth := marks[-1].level - marks[-2].level) > 0:
                    left = (loop.total or _LONGEST_UNKNOWN_LOOP) - progress.iterations
                    is_open = not gpu.has_overflowed and marks[-1].skipped == marks[-2].skipped
                    loop.wants_more |= is_open and marks[-1].peak + growth * left > gpu.allocator.limit

    def note_end(self, loop: Loop) -> None:
        progress = self._loops.pop(loop, None)
        for gpu in progress.marks if progress else ():
            if progress and (loop.is_cut or gpu.has_overflowed or self._skipped):
                self._judge(loop, progress, gpu)

    def note_stop(self) -> None:
        self._training.is_cut = True
        self.note_end(self._training)

    def note_failure(self, device: torch.device) -> None:
        """Real loops go first, since they know their length."""
        gpu = self._tracker.gpus[device]
        for loop, progress in sorted(self._loops.items(), key=lambda pair: pair[0] is self._training):
            if gpu in progress.marks:
                self._judge(loop, progress, gpu, has_failed=True)

    def _mark(self, gpu: GpuMemory, progress: _Progress, is_late: bool) -> _Mark:
        gpu.collect()
        history = gpu.history
        for other in self._loops.values():
            other.peaks[gpu] = max(other.peaks.get(gpu, 0), history.recent_peak)
        history.recent_peak = history.allocated
        skipped = sum(size for allocation, size in self._skipped.items() if allocation in history.living)
        peak = progress.peaks.pop(gpu) + skipped
        return _Mark(history.count, history.allocated + skipped, peak, skipped, is_late)

    def _judge(self, loop: Loop, progress: _Progress, gpu: GpuMemory, *, has_failed: bool = False) -> None:
        marks, limit = list(progress.marks[gpu]), gpu.allocator.limit
        usual = [mark for mark in marks if not mark.is_late]
        growth = _steady_growth(usual)
        if gpu.device in self.found or not growth or _was_let_go(gpu, usual, marks[-1], growth):
            return
        if usual[1].peak - 2 * growth > limit:  # It would not fit without the leak either.
            return
        leftovers = _leftovers(gpu, marks, growth)
        keeper = find_keeper(leftovers, loop.location)
        has_run_out = has_failed or gpu.has_overflowed
        if not leftovers or not (has_run_out or (keeper and not keeper.may_be_bounded)):
            return
        done = progress.iterations - len(marks) + len(usual)
        total = loop.total or _LONGEST_UNKNOWN_LOOP
        total = min(total, keeper.most_items or total) if keeper else total
        # Joining each result to the earlier ones holds them twice.
        rise = max(growth, min(later.peak - earlier.peak for earlier, later in pairwise(usual[-4:])))
        runs_out_at = done + 1 + (0 if has_failed else (limit - usual[-1].peak) // rise)
        if runs_out_at > total and not has_run_out:
            skipped = self._skipped[leftovers[0]] = growth * max(total - progress.iterations, 0) * loop.is_cut
            if loop.total:
                most = max(self.most_skipped.get(gpu.device, 0), marks[-1].skipped + skipped)
                self.most_skipped[gpu.device] = most
            return
        steps = self.steps - progress.first_step
        unit = "step" if 0 < steps <= progress.iterations and not usual[-1].skipped else "iteration"
        made_at = max(leftovers, key=lambda each: each.size).user_line
        self.found[gpu.device] = Leak(growth, unit, max(runs_out_at, 1), loop.total, keeper, made_at)


def _steady_growth(marks: Sequence[_Mark]) -> int:
    """The bytes that each iteration adds, or 0 if that is not steady or not yet known."""
    gaps = len(marks) - 1
    if gaps < _STRETCHES:
        # An inner loop has shown that the growth is steady.
        is_known = gaps > 0 and marks[-1].skipped > marks[-2].skipped
        return max(marks[-1].level - marks[-2].level, 0) if is_known else 0
    ends = [gaps * stretch // _STRETCHES for stretch in range(_STRETCHES + 1)]
    rates = [(marks[end].level - marks[start].level) // (end - start) for start, end in pairwise(ends)]
    return min(rates) if min(rates) > 0 and rates[-1] >= _STEADY * rates[-2] else 0


def _was_let_go(gpu: GpuMemory, usual: Sequence[_Mark], last: _Mark, growth: int) -> bool:
    """By a late iteration. The level alone does not tell, since a ragged last batch lowers it too."""
    numbers = range(usual[0].allocations, usual[-1].allocations)
    kept = last.skipped + sum(each.size for each in gpu.history.living if each.number in numbers)
    return last.level < usual[-1].level and 2 * kept < growth * (len(usual) - 1)


def _leftovers(gpu: GpuMemory, marks: Sequence[_Mark], growth: int) -> list[Allocation]:
    """What the loop has made and is still alive, oldest first. If possible, not the latest iteration's."""
    made = [each for each in gpu.history.living if each.number >= marks[0].allocations]
    older = [each for each in made if each.number < marks[-2].allocations]
    is_enough = sum(each.size for each in older) + marks[-1].skipped >= growth
    return sorted(older if older and is_enough else made, key=lambda each: each.number)


def leak_finding(leak: Leak, gpu: GpuMemory, failure: FailedAllocation | None) -> Finding:
    keeper = leak.keeper
    is_shown = failure is not None or (keeper is not None and leak.total is not None)
    subject = f"`{keeper.name}` keeps" if keeper else "something keeps"
    length = f" of {leak.total:,}" if leak.total else ""
    return finding_at(
        keeper.location if keeper else leak.made_at,
        rule=Rule.MEMORY_LEAK,
        severity=Severity.ERROR if is_shown else Severity.WARNING,
        message=f"{subject} {size(leak.growth)} more in each {leak.unit}, so the {title_of(gpu.card)} "
        f"runs out near {leak.unit} {leak.runs_out_at:,}{length}",
        path=keeper.name if keeper else None,
        used_at=failure.location if failure else None,
        raises=failure.error.partition(" GPU ")[0] if failure else None,
        detail=_THROUGH_GRAPH if keeper and keeper.keeps_graph else Rule.MEMORY_LEAK.explanation,
        help=keeper.remedy if keeper else "# Keep a copy on the CPU, with `.detach().cpu()`, or drop it.",
    )


_THROUGH_GRAPH = (
    "A tensor that needs gradients keeps its autograd graph, and with it every activation that was saved for "
    "a backward pass that has not freed it."
)
