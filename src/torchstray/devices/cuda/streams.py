"""Streams and events. Every call has finished when it returns, so there is never anything to wait for."""

import itertools
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from torchstray.compat.driver import BINDINGS
from torchstray.compat.patching import Patch
from torchstray.devices.backend import Function
from torchstray.devices.cuda.runtime import gpu
from torchstray.devices.machine import DeviceLike, Machine
from torchstray.devices.replacing import replace_functions, returns, simulated_class
from torchstray.state import tags

_REASON = "A real stream or event needs the driver."
_CUDA_DEVICE_TYPE = 1


@dataclass(eq=False)
class Event:
    enable_timing: bool = False
    blocking: bool = False
    interprocess: bool = False
    external: bool = False
    device: torch.device | None = field(default=None, init=False)
    _recorded_at: float | None = field(default=None, init=False, repr=False)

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


@dataclass(frozen=True)
class Stream:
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

    def synchronize(self) -> None: ...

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
