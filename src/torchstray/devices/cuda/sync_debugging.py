"""`torch.cuda.set_sync_debug_mode`: a warning or an error for each call that waits for the GPU."""

import threading
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from torchstray.compat.operators import describe, takes_functions
from torchstray.compat.patching import Patch
from torchstray.devices.backend import Function, Handler
from torchstray.devices.calls import run
from torchstray.devices.cuda.waits import INDEXING, waits_of
from torchstray.devices.events import Observer, Transfer
from torchstray.devices.machine import Machine
from torchstray.devices.notices import warn_once
from torchstray.devices.operator_hook import OperatorCall, OperatorHook, Proceed, Stage
from torchstray.devices.placement import place_of, tensors_in
from torchstray.devices.replacing import replace_functions
from torchstray.state.tags import CPU

_MODES = ("default", "warn", "error")
_WAITED = "called a synchronizing CUDA operation"
_PROTOTYPE = (
    "Synchronization debug mode is a prototype feature and does not yet detect all synchronizing operations"
)
_MAY_NOT_BLOCK = (Tensor.to, Tensor.cuda, Tensor.copy_, Tensor.type)


class _Thread(threading.local):
    is_non_blocking = False


class SyncDebugging(OperatorHook, Observer):
    """It is a part of the machine, and sees no call until the program first turns it on."""

    stage = Stage.CHECK

    def __init__(self) -> None:
        self.mode = "default"
        self._thread = _Thread()

    def install(self, machine: Machine) -> None:
        machine.hooks.add(self)
        machine.global_observers += (self,)
        for func in _MAY_NOT_BLOCK:
            machine.handlers[func] = partial(self._copy, machine.handlers[func])
        machine.handlers[Tensor.tolist] = partial(self._to_list, machine.handlers.get(Tensor.tolist, run))

    def report_wait(self) -> None:
        if self.mode == "error":
            raise RuntimeError(_WAITED)
        if self.mode == "warn":
            warnings.warn(_WAITED, UserWarning, stacklevel=2)

    def wants(self, func: Any, args: Any, kwargs: Any) -> bool:
        if func is F.one_hot and (args[1] if len(args) > 1 else kwargs.get("num_classes", -1)) != -1:
            return False  # Only the CPU reads the indices, to check their range.
        return self.mode != "default"

    def wants_backward(self, roots: Any) -> bool:
        return self.mode != "default"

    def run(self, call: OperatorCall, proceed: Proceed) -> Any:
        if any(map(_is_on_gpu, call.inputs)) and not takes_functions(call.operator):
            name = describe(call.operator).name.partition(".")[0]
            uploads = name in INDEXING and any(
                each.dim() and place_of(each) is CPU for each in tensors_in(call.args[1])
            )
            if uploads or waits_of(
                name, call.args, call.kwargs, _is_array_on_gpu if call.in_backward else _is_on_gpu
            ):
                self.report_wait()
        return proceed(call)

    def on_transfer(self, transfer: Transfer) -> None:
        involves_host = CPU in (transfer.source.device, transfer.result.device)
        if involves_host and transfer.source.tensor.numel() and not self._thread.is_non_blocking:
            self.report_wait()

    def _copy(
        self,
        handler: Handler,
        machine: Machine,
        func: Function,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        flags = (value for value in args if isinstance(value, bool))
        self._thread.is_non_blocking = kwargs.get("non_blocking", next(flags, False))
        try:
            return handler(machine, func, args, kwargs)
        finally:
            self._thread.is_non_blocking = False

    def _to_list(
        self,
        handler: Handler,
        machine: Machine,
        func: Function,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        if _is_on_gpu(args[0]) and args[0].numel():
            self.report_wait()
        return handler(machine, func, args, kwargs)


def patches() -> Iterator[Patch]:
    functions: dict[str, Function] = {
        "set_sync_debug_mode": _set_mode,
        "get_sync_debug_mode": lambda machine: _MODES.index(machine.part(SyncDebugging).mode),
    }
    yield from replace_functions((torch.cuda,), functions, "The real mode is the driver's.", backend="cuda")


def _set_mode(machine: Machine, debug_mode: int | str) -> None:
    machine.initialize()
    if debug_mode not in (*_MODES, *range(len(_MODES))):
        expected = "`default`, `warn`, `error`" if isinstance(debug_mode, str) else "0,1,2"
        raise RuntimeError(f"invalid value of debug_mode, expected one of {expected}")
    warn_once(machine, _PROTOTYPE)
    debugging = machine.part(SyncDebugging)
    debugging.mode = debug_mode if isinstance(debug_mode, str) else _MODES[debug_mode]
    if debugging.mode != "default" and debugging not in machine.hooks.all:
        debugging.install(machine)


def _is_on_gpu(tensor: Tensor) -> bool:
    return (place_of(tensor) or CPU).type == "cuda"


def _is_array_on_gpu(tensor: Tensor) -> bool:
    """A scalar that a backward formula made is taken for the GPU's, but may well be the host's."""
    return tensor.dim() > 0 and _is_on_gpu(tensor)
