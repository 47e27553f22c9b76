"""Switches a simulated accelerator on and off."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import TracebackType
from typing import Self

import torch

from torchstray.compat.driver import forget_device_modules
from torchstray.compat.function_modes import chosen_default_device, switched_on
from torchstray.compat.late_patching import patched_on_import
from torchstray.compat.patching import patched
from torchstray.device_names import BACKENDS, DEFAULT_DEVICE, DEFAULT_GPU_MODEL, check_count
from torchstray.devices import machine as machines
from torchstray.devices.backend import backend_named
from torchstray.devices.cards import CARDS, GpuSpec
from torchstray.devices.events import Observer
from torchstray.devices.gpu_list import gpu_list_disregarded
from torchstray.devices.handlers import common_handlers
from torchstray.devices.machine import Machine
from torchstray.devices.mode import MODE
from torchstray.devices.patches import LATE_PATCHES, common_patches
from torchstray.devices.patches.compilers import eager_from_the_start
from torchstray.devices.xla.hint import hinting_at_xla

_lock = threading.RLock()
"""Held while a simulation is entered or left, which threads may do in any order."""
_running_machine = ExitStack()
"""Switches the machine off, when the last simulation is left."""


class Simulation:
    """While it is entered, torch behaves as if the machine had `gpus` accelerators of the type `device`.

    It can be entered again, and inside another of the same description. Only the innermost one's `observers`
    and `continue_on_mismatch` are in force, and both may be changed at any time. With no `card`, it takes
    that of the simulation around it, or the default. Only one that `heeds_gpu_list` lets the value that
    `CUDA_VISIBLE_DEVICES` has at its start hide GPUs.
    """

    def __init__(
        self,
        device: str = DEFAULT_DEVICE,
        *,
        gpus: int = 1,
        card: GpuSpec | None = None,
        observers: Iterable[Observer] = (),
        continue_on_mismatch: bool = False,
        heeds_gpu_list: bool = False,
    ) -> None:
        if device not in BACKENDS:
            raise ValueError(f"Cannot simulate {device!r}. Choose from: {', '.join(BACKENDS)}.")
        check_count(device, gpus)
        self.device = device
        self.gpus = gpus
        self.card = card
        self.observers = list(observers)
        self.continue_on_mismatch = continue_on_mismatch
        """After telling the observers of a mismatch, go on as if the misplaced operands had been moved."""
        self.caveats: list[str] = []
        """What ran differently from real hardware, as distinct sentences in the order of their causes."""
        self._heeds_gpu_list = heeds_gpu_list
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
        with _lock, ExitStack() as entry:
            if not (self._heeds_gpu_list or machines.running):
                entry.enter_context(gpu_list_disregarded())
            machine = machines.running or _running_machine.enter_context(self._new_machine())
            self._check_fits(machine)
            entry.enter_context(self._in_scope(machine))
            entry.enter_context(switched_on(MODE))
            self._entries.append(entry.pop_all())
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with _lock:
            self._entries.pop().close()

    def _check_fits(self, machine: Machine) -> None:
        if (machine.backend.name, len(machine.devices)) != (self.device, self.gpus):
            raise RuntimeError(
                f"Cannot simulate {self.device} with gpus={self.gpus} inside a simulation of "
                f"{machine.backend.name} with gpus={len(machine.devices)}. Leave that one first."
            )
        if self.card not in (None, machine.card):
            raise RuntimeError(
                f"Cannot change the card inside a simulation of {machine.card.name}. Leave that one first."
            )

    @contextmanager
    def _in_scope(self, machine: Machine) -> Iterator[None]:
        outermost = self._counting is None
        if outermost:
            self._counting = machine, machine.operations
        machine.scopes.append(self)
        try:
            yield
        finally:
            del machine.scopes[-1 - machine.scopes[::-1].index(self)]
            if outermost:
                self._earlier_operations, self._counting = self.operations, None
            if not machine.scopes:
                _running_machine.close()

    @contextmanager
    def _new_machine(self) -> Iterator[Machine]:
        backend = backend_named(self.device)
        card = self.card or CARDS[DEFAULT_GPU_MODEL]
        machine = Machine(backend, self.gpus, card, common_handlers() | dict(backend.handlers))
        default_device = chosen_default_device()
        with (
            patched(common_patches()),
            patched(backend.patches(machine)),
            patched_on_import({**LATE_PATCHES, **backend.late_patches}),
            machine.started(),
            backend.surroundings(machine),
        ):
            forget_device_modules()
            eager_from_the_start(machine)
            for hook in backend.hooks(machine):
                machine.hooks.add(hook)
            if not backend.provides_torch_xla:
                machine.cleanup.enter_context(hinting_at_xla(machine))
            try:
                yield machine
            finally:
                forget_device_modules()
                chosen = chosen_default_device()
                if chosen is not None and machine.is_accelerator(chosen):
                    torch.set_default_device(default_device)


def active() -> Simulation | None:
    """The innermost simulation that is entered."""
    scopes = machines.running.scopes if machines.running else []
    return next((entered for entered in reversed(scopes) if isinstance(entered, Simulation)), None)
