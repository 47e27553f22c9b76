"""What the program does during a loop, which tells what kind of loop it is."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchstray.compat.modules import own_children, own_parameters
from torchstray.diagnose.dispatch import Watch
from torchstray.dry_run.evaluations import Evaluations
from torchstray.dry_run.journal import Journal, Reached

if TYPE_CHECKING:
    from torchstray.dry_run.loops.short_loop import ShortLoop


@dataclass(slots=True)
class Workload:
    """What has happened since one loop began."""

    calls_at_start: int
    calls_at_iteration: int
    """`Activity.calls` as the running iteration began."""
    operations_at_start: int
    repeats_calls: bool = False
    """Whether a module was called in two iterations. A loop over layers calls each of them once."""
    has_loader: bool = False
    builds: bool = False
    """Whether a module or an optimizer was made."""
    steps: int = 0
    training_iterations: int = 0
    latest_training: int = -1


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.loops: list[ShortLoop] = []
        """Those that are running, outermost first."""


class Activity(Watch):
    """Keeps the workload of each running loop up to date, with what happens in its own thread."""

    def __init__(self, journal: Journal) -> None:
        self.thread = _ThreadState()
        self.calls = 0
        self._journal = journal
        self._main_loops = self.thread.loops
        self._evaluations = Evaluations(journal)
        self._last_calls: dict[int, int] = {}
        """By a module's id: the value of `calls` at its latest call."""

    def on_call(self, module: nn.Module, _args: object) -> None:
        """A forward pre-hook. Modules with no state do not count, since layers may share an activation."""
        if torch.compiler.is_dynamo_compiling() or not (own_children(module) or own_parameters(module)):
            return
        self.calls += 1
        previous, self._last_calls[id(module)] = self._last_calls.get(id(module), 0), self.calls
        for loop in self.thread.loops:
            if loop.workload.calls_at_start < previous <= loop.workload.calls_at_iteration:
                loop.workload.repeats_calls = True
        self._evaluations.on_call(module)

    def on_construct(self, new: nn.Module | Optimizer) -> None:
        for loop in self.thread.loops:
            loop.workload.builds = True

    def on_backward(self, roots: Sequence[Tensor]) -> None:
        self._note_training(steps=0)

    def on_differentiate(self, inputs: Sequence[Tensor]) -> None:
        self._note_training(steps=0)

    def after_step(self, optimizer: Optimizer) -> None:
        self._note_training(steps=1)

    def progress(self) -> str:
        """Where the main thread is in the real job. Another thread may ask."""
        loop = next((each for each in list(self._main_loops) if each.is_busy), None)
        return f"; at iteration {loop.index + 1:,} of `{loop.site.title}`" if loop else ""

    def _note_training(self, steps: int) -> None:
        self._journal.add_once(Reached.TRAINING)
        for loop in self.thread.loops:
            workload = loop.workload
            workload.steps += steps
            workload.training_iterations += workload.latest_training != loop.index
            workload.latest_training = loop.index
