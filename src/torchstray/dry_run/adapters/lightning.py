"""Shortens Lightning's loops over epochs and training batches, by moving its own counters forward.

So `current_epoch`, `global_step` and `batch_idx` are those of the real job. Validation needs nothing here: it
ends with its DataLoader.
"""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from types import ModuleType
from typing import Any

from torchstray.compat.hooks import around
from torchstray.compat.patching import Patch
from torchstray.dry_run.journal import Reached
from torchstray.dry_run.loops.iterations import Iterations, site_of_call
from torchstray.dry_run.loops.short_loop import Context

_REASON = "Lightning has no way to skip epochs or batches."
_UNLIMITED = -1


def patches(context: Context, module: ModuleType) -> Iterator[Patch]:
    fit, epoch = _Fit(context), _Epoch(context)
    yield around(module._FitLoop, "run", fit.running, _REASON)
    yield around(module._FitLoop, "on_advance_start", fit.starting_epoch, _REASON)
    yield around(module._TrainingEpochLoop, "run", epoch.running, _REASON)
    yield around(module._TrainingEpochLoop, "advance", epoch.taking_batch, _REASON)


def checkpoint_patches(context: Context, module: ModuleType) -> Iterator[Patch]:
    @contextmanager
    def searching(*_args: object) -> Iterator[None]:
        context.journal.add_once(Reached.LIBRARY_SEARCH)
        yield

    if hasattr(module.ModelCheckpoint, "_find_last_checkpoints"):
        reason = "Its other looks at the disk only avoid a name that is taken."
        yield around(module.ModelCheckpoint, "_find_last_checkpoints", searching, reason)


class _Loop:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._iterations: Iterations | None = None

    @contextmanager
    def running(self, *_args: object) -> Iterator[None]:
        outer, self._iterations = self._iterations, None
        try:
            yield
        finally:
            self._iterations = outer

    def _skipped(self, title: str, left: float) -> int:
        """Begin the next iteration. Lightning takes `StopIteration` for the end of a loop that has none."""
        if self._iterations is None:
            numbers = itertools.repeat(0) if math.isinf(left) else range(max(math.ceil(left), 1))
            self._iterations = Iterations(self._context, site_of_call(self._context, title), numbers)
        loop = self._iterations.loop
        before = loop.index
        if next(self._iterations, None) is None and loop.is_late:
            raise StopIteration
        return max(loop.index - before - 1, 0)


class _Fit(_Loop):
    @contextmanager
    def running(self, fit_loop: Any, *_args: object) -> Iterator[None]:  # type: ignore[override]
        if site_of_call(self._context, "").location in self._context.plan.resumed_loops:
            _leave_room_to_train(fit_loop)
        with super().running():
            yield

    @contextmanager
    def starting_epoch(self, fit_loop: Any) -> Iterator[None]:
        trainer, batches = fit_loop.trainer, fit_loop.max_batches
        left = math.inf if trainer.max_epochs == _UNLIMITED else trainer.max_epochs - trainer.current_epoch
        if math.isfinite(batches):
            left = min(left, _batches_left(trainer) / batches)
        if skipped := self._skipped("the epochs of Lightning", left):
            _add(skipped, fit_loop.epoch_progress.total, fit_loop.epoch_progress.current)
            if math.isfinite(batches):
                _add(skipped * batches, fit_loop.epoch_loop.batch_progress.total)
                _add_steps(
                    skipped * math.ceil(batches / trainer.accumulate_grad_batches), fit_loop.epoch_loop
                )
        yield


class _Epoch(_Loop):
    @contextmanager
    def taking_batch(self, epoch_loop: Any, fetcher: Any) -> Iterator[None]:
        trainer, progress = epoch_loop.trainer, epoch_loop.batch_progress
        done, group = progress.current.ready, trainer.accumulate_grad_batches
        left = min(trainer.num_training_batches - done, _batches_left(trainer))
        if skipped := self._skipped("the batches of Lightning", left):
            _add(skipped, progress.total, progress.current)
            _add_steps((done + skipped) // group - done // group, epoch_loop)
            fetcher.fetched += skipped
        if math.isinf(left) and self._iterations and self._iterations.loop.is_at_last_stop:
            fetcher.done = True  # A stream ends here, and validation follows.
        yield


def _batches_left(trainer: Any) -> float:
    """Until `max_steps`."""
    if trainer.max_steps == _UNLIMITED:
        return math.inf
    steps = (trainer.max_steps - trainer.global_step) / _steps_per_update(trainer)
    return float(steps * trainer.accumulate_grad_batches)


def _steps_per_update(trainer: Any) -> int:
    """`global_step` counts the step of each optimizer."""
    return max(len(trainer.optimizers), 1)


def _add_steps(updates: int, epoch_loop: Any) -> None:
    trainer = epoch_loop.trainer
    if trainer.lightning_module.automatic_optimization:
        progress = epoch_loop.automatic_optimization.optim_progress.optimizer.step
    else:
        progress = epoch_loop.manual_optimization.optim_step_progress
    _add(updates * _steps_per_update(trainer), progress.total, progress.current)
    epoch_loop._batches_that_stepped += updates


def _add(count: int, *trackers: Any) -> None:
    for tracker in trackers:
        for field in fields(tracker):
            setattr(tracker, field.name, getattr(tracker, field.name) + count)


def _leave_room_to_train(fit_loop: Any) -> None:
    """The checkpoint is of the last step. A real job would resume from an earlier one, and train on."""
    trainer = fit_loop.trainer
    if (
        trainer.max_epochs != _UNLIMITED
        and fit_loop.epoch_progress.current.processed + 1 >= trainer.max_epochs
    ):
        fit_loop.max_epochs += 1
    if trainer.max_steps != _UNLIMITED and trainer.global_step >= trainer.max_steps:
        fit_loop.epoch_loop.max_steps += 2
