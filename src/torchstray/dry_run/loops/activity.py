"""What the program has done so far, by which a loop tells what kind of loop it is."""

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchstray.compat.modules import own_children, own_parameters
from torchstray.diagnose.dispatch import Watch
from torchstray.dry_run.journal import Journal, Reached

if TYPE_CHECKING:
    from torchstray.dry_run.loops.short_loop import ShortLoop


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.loops: list[ShortLoop] = []


class Activity(Watch):
    """Tells each loop of the work that is done while it runs, in its own thread."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.thread = _ThreadState()
        self.calls = 0
        self._main_loops = self.thread.loops
        self._has_trained = False
        self._last_calls: dict[int, int] = {}
        """By a module's id: the value of `calls` at its latest call."""

    def on_call(self, module: nn.Module, _args: object) -> None:
        """A forward pre-hook. A loop over layers calls each one once, though they may share an activation."""
        if torch.compiler.is_dynamo_compiling() or not (own_children(module) or own_parameters(module)):
            return
        self.calls += 1
        previous, self._last_calls[id(module)] = self._last_calls.get(id(module), 0), self.calls
        for loop in self.thread.loops:
            if loop.calls_at_start < previous <= loop.calls_at_iteration:
                loop.repeats_calls = True
        if not torch.is_grad_enabled() and not module.training and self._has_trained:
            self._journal.add_once(Reached.EVALUATION)

    def progress(self) -> str:
        """Where the main thread is in the real job. Another thread may ask."""
        loop = next((each for each in list(self._main_loops) if each.is_busy), None)
        return f"; at iteration {loop.index + 1:,} of `{loop.site.title}`" if loop else ""

    def on_backward(self, roots: Sequence[Tensor]) -> None:
        self._has_trained = True
        for loop in self.thread.loops:
            loop.note_training()

    on_differentiate = on_backward  # type: ignore[assignment]

    def after_step(self, optimizer: Optimizer) -> None:
        for loop in self.thread.loops:
            loop.note_training()
            loop.steps += 1
