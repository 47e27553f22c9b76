"""MPS's one stream, and its events. Every call has finished when it returns, so nothing is waited for."""

import time
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from torchstray.compat.driver import BINDINGS
from torchstray.compat.patching import Patch
from torchstray.devices.machine import DeviceLike, Machine
from torchstray.devices.replacing import replace_functions, returns, simulated_class

_REASON = "A real stream or event needs Metal."


class _Finished:
    device = torch.device("mps", 0)

    def __init__(self, *args: object, **options: object) -> None: ...

    def query(self) -> bool:
        return True

    def synchronize(self, *_: object) -> None: ...


class _Event(_Finished):
    _recorded_at = 0.0
    wait = _Finished.synchronize

    def record(self, stream: object = None) -> None:
        self._recorded_at = time.perf_counter()

    def elapsed_time(self, end_event: "_Event") -> float:
        """In milliseconds, of the CPU's work."""
        return 1000 * (end_event._recorded_at - self._recorded_at)


class _Stream(_Finished, nullcontext[None]):
    stream_id = device_index = 0
    enter_result = None
    wait_event = wait_stream = _Finished.synchronize

    def record_event(self, event: _Event | None = None) -> _Event:
        event = event or _Event()
        event.record()
        return event

    def is_capturing(self) -> bool:
        return False


def patches() -> Iterator[Patch]:
    yield Patch(torch.mps, "Event", _Event, _REASON)
    for name, kind in (("Event", _Event), ("Stream", _Stream)):
        simulated = simulated_class(getattr(torch, name), partial(_new, kind), instances=kind, backend="mps")
        yield Patch(torch, name, simulated, _REASON)
    functions = {"_accelerator_getStream": returns(_Stream()), "_accelerator_setStream": returns(None)}
    yield from replace_functions((BINDINGS,), functions, _REASON, backend="mps")


def _new(
    kind: type, machine: Machine, original: type, /, device: DeviceLike | None = None, **options: Any
) -> Any:
    is_on_mps = device is None or machine.is_accelerator(machine.resolve(device))
    return kind() if is_on_mps else original(device, **options)
