"""Switches a simulated accelerator on and off."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from types import TracebackType
from typing import Self

import torch

from torchstray.compat.driver import forget_device_modules
from torchstray.compat.function_modes import chosen_default_device, switched_on
from torchstray.compat.late_patching import patched_on_import
from torchstray.compat.patching import patched
from torchstray.device_names import KINDS, MOST_GPUS
from torchstray.devices import machine as machines
from torchstray.devices.backend import Backend
from torchstray.devices.events import Observer
from torchstray.devices.handlers import common_handlers
from torchstray.devices.machine import Machine
from torchstray.devices.mode import MODE
from torchstray.devices.patches import LATE_PATCHES, common_patches
from torchstray.devices.patches.compilers import eager_from_the_start
from torchstray.devices.xla.hint import hinting_at_xla

_HOMES = {
    "cuda": ("torchstray.devices.cuda", "CUDA"),
    "xla": ("torchstray.devices.xla.device", "XLA"),
}
"""The module and the name of each `Backend`, which is imported only when it is asked for."""


class Simulation:
    """While it is entered, torch behaves as if the machine had `gpus` accelerators of this kind.

    It can be entered again, and inside another of the same kind and count. Only the innermost one's
    `observers` and `continue_on_mismatch` are in force, and both may be changed at any time.
    """

    def __init__(
        self,
        kind: str = "cuda",
        *,
        gpus: int = 1,
        observers: Iterable[Observer] = (),
        continue_on_mismatch: bool = False,
    ) -> None:
        if kind not in KINDS:
            raise ValueError(f"Cannot simulate {kind!r}. Choose from: {', '.join(KINDS)}.")
        if type(gpus) is not int or not 1 <= gpus <= MOST_GPUS:
            raise ValueError(f"gpus must be a whole number from 1 to {MOST_GPUS}, not {gpus!r}.")
        self.kind = kind
        self.gpus = gpus
        self.observers = list(observers)
        self.continue_on_mismatch = continue_on_mismatch
        """After telling the observers of a mismatch, go on as if the misplaced operands had been moved."""
        self.caveats: list[str] = []
        """What ran differently from real hardware, as distinct sentences in the order of their causes."""
        self._entries: list[ExitStack] = []
        self._earlier_operations = 0
        self._counting: tuple[Machine, int] | None = None

    @property
    def operations(self) -> int:
        """How many calls have run on the simulated devices."""
        if self._counting is None:
            return self._earlier_operations
        machine, at_entry = self._counting
        return self._earlier_operations + machine.operations - at_entry

    def __enter__(self) -> Self:
        with ExitStack() as entry:
            machine = self._running_machine() or entry.enter_context(_new_machine(self.kind, self.gpus))
            entry.enter_context(switched_on(MODE))
            entry.enter_context(self._attending(machine))
            self._entries.append(entry.pop_all())
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._entries.pop().close()

    def _running_machine(self) -> Machine | None:
        machine = machines.running
        if machine is not None and (machine.kind.name, len(machine.devices)) != (self.kind, self.gpus):
            raise RuntimeError(
                f"Cannot simulate {self.kind} with gpus={self.gpus} inside a simulation of "
                f"{machine.kind.name} with gpus={len(machine.devices)}. Leave that one first."
            )
        return machine

    @contextmanager
    def _attending(self, machine: Machine) -> Iterator[None]:
        outermost = self._counting is None
        if outermost:
            self._counting = machine, machine.operations
        machine.scopes.append(self)
        try:
            yield
        finally:
            # Threads need not leave in the order in which they entered.
            del machine.scopes[-1 - machine.scopes[::-1].index(self)]
            if outermost:
                self._earlier_operations, self._counting = self.operations, None


def active() -> Simulation | None:
    """The innermost simulation that is entered."""
    scopes = machines.running.scopes if machines.running else []
    return next((entered for entered in reversed(scopes) if isinstance(entered, Simulation)), None)


@contextmanager
def _new_machine(name: str, count: int) -> Iterator[Machine]:
    module, attribute = _HOMES[name]
    kind: Backend = getattr(import_module(module), attribute)
    machine = Machine(kind, count, common_handlers() | dict(kind.handlers))
    default_device = chosen_default_device()
    with (
        patched(common_patches()),
        patched(kind.patches(machine)),
        patched_on_import({**LATE_PATCHES, **kind.late_patches}),
        machine.started(),
    ):
        forget_device_modules()
        eager_from_the_start(machine)
        if name != "xla":
            machine.cleanup.enter_context(hinting_at_xla(machine))
        try:
            yield machine
        finally:
            forget_device_modules()
            chosen = chosen_default_device()
            if chosen is not None and machine.is_accelerator(chosen):
                torch.set_default_device(default_device)
