"""Telling observers when DataParallel or DistributedDataParallel refuses a model for where it is.

Both check in Python and raise an error of their own, which no call on a tensor would show.
"""

from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from torchstray.compat.patching import Patch
from torchstray.devices.backend import Function
from torchstray.devices.events import Operand
from torchstray.devices.machine import DeviceLike, Machine
from torchstray.devices.replacing import around

_REASON = "It checks the model's device in Python."
_NOT_ON_FIRST_GPU = "module must have its parameters and buffers on device"
_NOT_ON_OWN_GPU = ("only work with single-device", "must be on the same type of devices")


def patches() -> Iterator[Patch]:
    yield around(DataParallel, "forward", _forward, _REASON, backend="cuda")
    yield around(DistributedDataParallel, "__init__", _construct, _REASON, backend="cuda")


def _forward(machine: Machine, original: Function, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(wrapper, *args, **kwargs)
    except RuntimeError as error:
        if str(error).startswith(_NOT_ON_FIRST_GPU):
            _refuse(machine, error, "DataParallel", wrapper.module, wrapper.src_device_obj)
        raise


def _construct(
    machine: Machine,
    original: Function,
    wrapper: Any,
    /,
    module: nn.Module,
    device_ids: list[DeviceLike] | None = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    try:
        original(wrapper, module, device_ids, *args, **kwargs)
    except ValueError as error:
        if any(words in str(error) for words in _NOT_ON_OWN_GPU):
            _refuse(machine, error, "DistributedDataParallel", module, (device_ids or [machine.current])[0])
        raise


def _refuse(machine: Machine, error: Exception, name: str, model: nn.Module, wanted: DeviceLike) -> None:
    device = machine.resolve(wanted)
    operands = (Operand(tensor, machine.locate(tensor)) for tensor in (*model.parameters(), *model.buffers()))
    if misplaced := next((each for each in operands if each.device != device), None):
        machine.refuse_operand(error, name, misplaced, device)
