"""Streams and events. Every call has finished when it returns, so there is never anything to wait for."""

import itertools
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from torchstray.compat.driver import BINDINGS
from torchstray.compat.patching import Patch
from torchstray.devices import machine as machines
from torchstray.devices.backend import Function
from torchstray.devices.cuda.runtime import gpu
from torchstray.devices.cuda.sync_debugging import SyncDebugging
from torchstray.devices.errors import NotSimulatedError
from torchstray.devices.machine import DeviceLike, Machine
from torchstray.devices.replacing import (
    replace_functions,
    returns,
    simulated_class,
    supply_functions,
)
from torchstray.state import tags

_REASON = "A real stream or event needs the driver."
_CUDA_DEVICE_TYPE = 1
_LEAST_PRIORITY, _GREATEST_PRIORITY = 0, -3


class _Unpicklable:
    """Like a real stream or event. Pickles from version 0.1.0, which wrote them, still open."""

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        name = type(self).__name__
        error = TypeError(f"cannot pickle '{name}' object")
        error.add_note(
            f"torchstray: a real torch.cuda.{name} cannot be saved or deep-copied either. "
            "Leave it out in `__getstate__`, or make it where it is used."
        )
        raise error


@dataclass(eq=False, repr=False)
class Event(_Unpicklable):
    enable_timing: bool = False
    blocking: bool = False
    interprocess: bool = False
    external: bool = False
    device: torch.device | None = field(default=None, init=False)
    _recorded_at: float | None = field(default=None, init=False, repr=False)

    @property
    def cuda_event(self) -> int:
        """A real event gets its handle when it is first recorded."""
        return 0 if self._recorded_at is None else id(self)

    event_id = cuda_event

    def __repr__(self) -> str:
        return f"<torch.cuda.Event {hex(self.cuda_event) if self.cuda_event else 'uninitialized'}>"

    def ipc_handle(self) -> NoReturn:
        raise NotSimulatedError.for_lack_of("sending a CUDA event to another process")

    def record(self, stream: "Stream | None" = None) -> None:
        self.device = (stream or torch.cuda.current_stream()).device
        self._recorded_at = time.perf_counter()

    def elapsed_time(self, end_event: Self) -> float:
        """In milliseconds, of the CPU's work."""
        if not (self.enable_timing and end_event.enable_timing):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._recorded_at is None or end_event._recorded_at is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return (end_event._recorded_at - self._recorded_at) * 1000

    def query(self) -> bool:
        return True

    def wait(self, stream: "Stream | None" = None) -> None: ...

    def synchronize(self) -> None: ...


@dataclass(frozen=True, repr=False)
class Stream(_Unpicklable):
    device: torch.device
    stream_id: int = 0
    priority: int = field(default=0, compare=False)
    _entries: list[Any] = field(default_factory=list, compare=False, repr=False)

    device_type = _CUDA_DEVICE_TYPE

    @property
    def device_index(self) -> int:
        return self.device.index

    @property
    def cuda_stream(self) -> int:
        return self.stream_id

    native_handle = cuda_stream

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return _LEAST_PRIORITY, _GREATEST_PRIORITY

    def __repr__(self) -> str:
        return f"<torch.cuda.Stream device={self.device} cuda_stream={self.cuda_stream:#x}>"

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False

    def wait_event(self, event: Event) -> None: ...

    def wait_stream(self, stream: Self) -> None: ...

    def synchronize(self) -> None:
        if machines.running is not None:
            machines.running.part(SyncDebugging).report_wait()

    def __enter__(self) -> Self:
        self._entries.append(torch.cuda.stream(self))  # type: ignore[arg-type]
        self._entries[-1].__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._entries.pop().__exit__(*exception)


class _CurrentStreams(threading.local):
    def __init__(self) -> None:
        self.by_device: dict[torch.device, Stream] = {}


def _stream_ids() -> Iterator[int]:
    return itertools.count(1)


def patches() -> Iterator[Patch]:
    for owner in (torch.cuda, torch.cuda.streams):
        yield _class(owner, "Stream", _new_stream, Stream)
        yield Patch(owner.Stream, "priority_range", staticmethod(Stream.priority_range), _REASON)
        yield _class(owner, "Event", _new_event, Event)
    yield _class(torch, "Stream", _new_stream_anywhere, Stream)
    yield _class(torch, "Event", _new_event_anywhere, Event)
    functions: dict[str, Function] = {
        "current_stream": _current_stream,
        "default_stream": _default_stream,
        "set_stream": _set_stream,
        "_accelerator_getStream": _current_stream,
        "_accelerator_setStream": _set_stream,
    }
    yield from replace_functions((torch.cuda, BINDINGS), functions, _REASON, backend="cuda")
    yield from supply_functions(BINDINGS, _BINDINGS, _REASON, backend="cuda")
    yield from replace_functions((Tensor,), {"record_stream": returns(None)}, _REASON, backend="cuda")


def _class(owner: Any, name: str, make: Function, instances: type) -> Patch:
    return Patch(
        owner, name, simulated_class(getattr(owner, name), make, instances=instances, backend="cuda"), _REASON
    )


def _new_stream(
    machine: Machine, original: type, /, device: DeviceLike | None = None, priority: int = 0, **known: int
) -> Stream:
    if "stream_id" in known:
        return Stream(tags.interned("cuda", known["device_index"]), known["stream_id"])
    priority = min(max(priority, _GREATEST_PRIORITY), _LEAST_PRIORITY)
    return Stream(gpu(machine, device), next(machine.part(_stream_ids)), priority)


def _new_event(machine: Machine, original: type, /, *args: Any, **kwargs: Any) -> Event:
    return Event(*args, **kwargs)


def _means_gpu(device: DeviceLike | None) -> bool:
    return device is None or isinstance(device, int) or torch.device(device).type == "cuda"


def _new_stream_anywhere(
    machine: Machine, original: type, /, device: DeviceLike | None = None, **options: Any
) -> Any:
    if not _means_gpu(device):
        return original(device, **options)
    return _new_stream(machine, original, device, **options)


def _new_event_anywhere(
    machine: Machine, original: type, /, device: DeviceLike | None = None, **options: Any
) -> Any:
    return Event(**options) if _means_gpu(device) else original(device, **options)


def _default_stream(machine: Machine, device: DeviceLike | None = None) -> Stream:
    return Stream(gpu(machine, device))


def _current_stream(machine: Machine, device: DeviceLike | None = None) -> Stream:
    place = gpu(machine, device)
    return machine.part(_CurrentStreams).by_device.get(place) or Stream(place)


def _set_stream(machine: Machine, stream: Stream | None) -> None:
    if stream is not None:
        machine.thread.index = stream.device_index
        machine.part(_CurrentStreams).by_device[stream.device] = stream


def _numbers_of(stream: Stream) -> tuple[int, int, int]:
    return stream.stream_id, stream.device_index, stream.device_type


def _set_stream_by_numbers(machine: Machine, /, stream_id: int, device_index: int, device_type: int) -> None:
    _set_stream(machine, Stream(gpu(machine, device_index), stream_id))


_BINDINGS: dict[str, Function] = {
    "_cuda_setStream": _set_stream_by_numbers,
    "_cuda_getCurrentStream": lambda machine, index: _numbers_of(_current_stream(machine, index)),
    "_cuda_getCurrentRawStream": lambda machine, index: _current_stream(machine, index).cuda_stream,
    "_cuda_getDefaultStream": lambda machine, index: _numbers_of(_default_stream(machine, index)),
}
