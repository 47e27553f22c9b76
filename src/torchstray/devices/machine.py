"""The state of the one running simulation: its devices, each thread's view of them, and who is watching."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from torchstray.compat.backing import real_device
from torchstray.compat.storage import disable_torch_function
from torchstray.device_names import BACKENDS, how_to_simulate
from torchstray.devices.backend import Backend, Function, Handler
from torchstray.devices.cards import GpuSpec
from torchstray.devices.errors import NotSimulatedError
from torchstray.devices.events import (
    Failure,
    Loop,
    Mismatch,
    Observer,
    Operand,
    OutOfMemory,
    RefusedCall,
    Transfer,
)
from torchstray.devices.operator_hook import OperatorHooks
from torchstray.state import tags
from torchstray.state.tags import CPU

DeviceLike = torch.device | str | int
Wrapper = Callable[["Machine", torch.device, Callable[[], Any]], Any]
"""Runs one call that computes on an accelerator: it gets the device, and a function that makes the call."""

_Part = TypeVar("_Part")

running: "Machine | None" = None
"""Read it as `machine.running`, since it changes."""


class SimulationScope(Protocol):
    observers: list[Observer]
    continue_on_mismatch: bool
    caveats: list[str]


class _ThreadState(threading.local):
    index = 0
    """Of the current device."""
    backward_device: torch.device | None = None
    """Set while autograd may show us tensors that it made in C++, which have no tag. Such a tensor agrees
    with every device, and says that it is on this one. At other times an untagged tensor is on the CPU."""


class Machine:
    """What is simulated: `count` devices of one backend, which are each a `card` if the backend has cards."""

    def __init__(
        self, backend: Backend, count: int, card: GpuSpec, handlers: Mapping[Function, Handler]
    ) -> None:
        self.backend = backend
        self.card = card
        self.devices: tuple[torch.device, ...] = tuple(
            tags.interned(backend.name, index) for index in range(count)
        )
        self.key = f"_torchstray_{backend.name}_{count}"
        self.handlers = dict(handlers)
        self.scopes: list[SimulationScope] = []
        """The nested simulations, outermost first. Only the last one is told of events."""
        self.global_observers: tuple[Observer, ...] = ()
        """Observers that are told of every event, whichever simulation is innermost."""
        self.wrappers: tuple[Wrapper, ...] = ()
        """Added when a program first needs one, so that other programs do not pay for it."""
        self.thread = _ThreadState()
        self.operations = 0
        self.has_saved_tensor_hooks = False
        """Whether the program has used any, as checkpointing does."""
        self.cleanup = ExitStack()
        """Closed when the simulation ends."""
        self.hooks = OperatorHooks(self.cleanup)
        self.lock = threading.RLock()
        """Held while state that all threads share is changed."""
        self._parts: dict[Callable[[], Any], Any] = {}
        self._user: int | None = None
        self._visible_count = 0

    @contextmanager
    def started(self) -> Iterator[None]:
        global running
        running = self
        try:
            with tags.kept_under(self.key), self.cleanup:
                yield
        finally:
            running = None

    def part(self, make: Callable[[], _Part]) -> _Part:
        """State that some feature keeps for as long as the simulation runs, made at its first use."""
        if make not in self._parts:
            self._parts[make] = make()
        part: _Part = self._parts[make]
        return part

    def wrap_calls(self, wrapper: Wrapper) -> None:
        if wrapper not in self.wrappers:
            self.wrappers = (*self.wrappers, wrapper)

    @property
    def current(self) -> torch.device:
        return self.devices[self.thread.index]

    @property
    def visible_count(self) -> int:
        """How many of `devices` the program can use. The environment decides, until one has been used."""
        return self._visible_count or self.backend.visible_count(self)

    @property
    def is_initialized(self) -> bool:
        """Whether this process has used a device."""
        return self._user == os.getpid()

    @property
    def is_bad_fork(self) -> bool:
        return self.backend.fork_error is not None and self._user not in (None, os.getpid())

    def initialize(self) -> None:
        if self.is_bad_fork:
            error = RuntimeError(self.backend.fork_error)
            self.report_failure(Failure(error))
            raise error
        if self._user is None:
            self._visible_count = self.visible_count
            if not self._visible_count:
                raise RuntimeError(f"No {self.backend.name.upper()} GPUs are available")
        self._user = os.getpid()

    def resolve(self, wanted: DeviceLike) -> torch.device:
        """The interned device that a `device=` argument means. An index alone means an accelerator."""
        device = torch.device(self.backend.name, wanted) if isinstance(wanted, int) else torch.device(wanted)
        if device.type in ("cpu", "meta"):
            return tags.interned(device.type)
        if device.type != self.backend.name:
            raise NotSimulatedError(self.absence_of(device.type))
        self.initialize()
        if device.index is None:
            return self.current
        if device.index >= self._visible_count:
            raise self.backend.missing_device(device)
        return self.devices[device.index]

    def absence_of(self, kind: str) -> str:
        """What to tell a program that asks for another kind of device."""
        absence = f"There is no {kind} device: torchstray is simulating a machine with {self.backend.name}."
        return f"{absence} {how_to_simulate(kind)}" if kind in BACKENDS else absence

    def is_accelerator(self, device: torch.device) -> bool:
        return device.type == self.backend.name

    def locate(self, tensor: Tensor) -> torch.device:
        """The interned device that the program is told `tensor` is on."""
        if device := tags.tag_of(tensor):
            return device
        real = real_device(tensor)
        return (self.thread.backward_device or CPU) if real == CPU else tags.interned(real.type, real.index)

    @contextmanager
    def assuming_device(self, device: torch.device) -> Iterator[None]:
        previous, self.thread.backward_device = self.thread.backward_device, device
        try:
            yield
        finally:
            self.thread.backward_device = previous

    @property
    def observers(self) -> Sequence[Observer]:
        # A thread can still be inside a call when the simulation ends.
        return (*self.scopes[-1].observers, *self.global_observers) if self.scopes else ()

    def refuse(self, mismatch: Mismatch) -> None:
        """Raise what the real device raises, or return if the simulation carries on."""
        with disable_torch_function():
            for observer in self.observers:
                observer.on_mismatch(mismatch)
        self._raise_unless_continuing(mismatch.error)

    def refuse_call(self, refused: RefusedCall) -> None:
        """As `refuse`, for a call on one device."""
        with disable_torch_function():
            for observer in self.observers:
                observer.on_refused_call(refused)
        self._raise_unless_continuing(refused.error)

    def _raise_unless_continuing(self, error: Exception) -> None:
        if not (self.scopes and self.scopes[-1].continue_on_mismatch):
            raise error

    def refuse_operand(
        self, error: Exception, operation: str, operand: Operand, wanted: torch.device
    ) -> None:
        """Refuse a call because its one relevant operand is not on `wanted`."""
        self.refuse(Mismatch(error, operation, (operand,), (operand,), wanted))

    def run_out_of_memory(self, event: OutOfMemory) -> None:
        """Raise what the real device raises, or return if the simulation carries on."""
        for observer in self.observers:
            observer.on_out_of_memory(event)
        if not (self.scopes and self.scopes[-1].continue_on_mismatch):
            raise event.error

    def report_iteration(self, loop: Loop) -> None:
        for observer in self.observers:
            observer.on_iteration(loop)

    def report_loop_end(self, loop: Loop) -> None:
        for observer in self.observers:
            observer.on_loop_end(loop)

    def report_transfer(self, source: Operand, result: Operand) -> None:
        with disable_torch_function():
            for observer in self.observers:
                observer.on_transfer(Transfer(source, result))

    def report_failure(self, failure: Failure) -> None:
        with disable_torch_function():
            for observer in self.observers:
                observer.on_failure(failure)

    def report_overwrite(self, target: Tensor) -> None:
        with disable_torch_function():
            for observer in self.observers:
                observer.on_overwrite(target)

    def report_host_result(self, operation: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        with disable_torch_function():
            for observer in self.observers:
                observer.on_host_result(operation, inputs, outputs)

    def report_backward(self, roots: Sequence[Tensor]) -> None:
        with disable_torch_function():
            for observer in self.observers:
                observer.on_backward(roots)

    def report_missing_gradient(self, tensor: Tensor) -> None:
        with disable_torch_function():
            for observer in self.observers:
                observer.on_missing_gradient(tensor)

    def report_differentiation(self, inputs: Sequence[Tensor]) -> None:
        with disable_torch_function():
            for observer in self.observers:
                observer.on_differentiate(inputs)

    def add_caveat(self, sentence: str) -> None:
        for scope in self.scopes:
            if sentence not in scope.caveats:
                scope.caveats.append(sentence)
