"""What each process of a launch has on, besides all that a run has."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch  # Before any module of ours is half loaded: see `diagnose.subprocesses`.
from torch.nn.modules.module import register_module_forward_pre_hook

from torchstray.compat.hooks import around
from torchstray.compat.late_patching import patched_on_import
from torchstray.compat.patching import Patch, patched
from torchstray.compat.rewriting import rewriting
from torchstray.devices import machine as machines
from torchstray.devices.hollow import hollow_tensors
from torchstray.devices.one_rank import Role, one_rank
from torchstray.diagnose.containment import contained
from torchstray.diagnose.dispatch import Watch
from torchstray.dry_run import adapters
from torchstray.dry_run.failures import failure_of
from torchstray.dry_run.job import Order
from torchstray.dry_run.journal import Journal, Reached
from torchstray.dry_run.loops.activity import Activity
from torchstray.dry_run.loops.loaders import loader_patches
from torchstray.dry_run.loops.runtime import Runtime
from torchstray.dry_run.loops.samplers import sampler_patches
from torchstray.dry_run.loops.short_loop import Context
from torchstray.dry_run.loops.source_pass import LoopPass
from torchstray.dry_run.loops.whole import WholeLoops


class Shortcuts:
    """A `running.options.Shortcuts`."""

    def __init__(self, order: Order) -> None:
        self._order = order
        self._journal = Journal(order.folder)
        self._activity = Activity(self._journal)
        self.watch: Watch = self._activity

    @contextmanager
    def installed(self) -> Iterator[None]:
        assert machines.running is not None
        whole = WholeLoops(self._order.job.whole)
        context = Context(machines.running, self._order.plan, self._journal, self._activity, whole)
        with ExitStack() as stack:
            self._reads = stack.enter_context(hollow_tensors())
            stack.enter_context(one_rank(self._role()))
            stack.enter_context(register_module_forward_pre_hook(self._activity.on_call))
            stack.enter_context(
                patched([*loader_patches(context), *sampler_patches(), *self._checkpoint_patches()])
            )
            stack.enter_context(rewriting(LoopPass(Runtime(context), whole)))
            stack.enter_context(patched_on_import(adapters.late_patches(context)))
            yield

    def _role(self) -> Role:
        sent = self._order.folder.with_name("broadcasts")
        return Role(self._order.plan.rank, sent, partial(self._journal.add_once, Reached.OTHER_RANKS))

    def on_uncaught(self, error: BaseException) -> None:
        with contained("judging an exception"):
            if failure := failure_of(error, self._reads.locations()):
                self._journal.add(failure)

    def progress(self) -> str:
        return self._activity.progress()

    def _checkpoint_patches(self) -> Iterator[Patch]:
        for name, event in (("save", Reached.SAVE), ("load", Reached.LOAD)):
            yield around(torch, name, self._noting(event), "The report says whether it was reached.")  # type: ignore[arg-type]

    def _noting(self, event: Reached) -> Callable[..., ExitStack]:
        def note(*_args: object, **_kwargs: object) -> ExitStack:
            self._journal.add_once(event)
            return ExitStack()

        return note
