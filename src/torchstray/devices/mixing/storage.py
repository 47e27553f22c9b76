"""`Tensor.set_`, which takes two tensors but never calls a function mode."""

from typing import Any

import torch
from torch import Tensor

from torchstray.compat.patching import Patch
from torchstray.devices.backend import Function
from torchstray.devices.events import Mismatch, Operand
from torchstray.devices.machine import Machine
from torchstray.devices.replacing import around
from torchstray.state import tags


def checked_set() -> Patch:
    return around(Tensor, "set_", _set, "A tensor cannot take a storage that is on another device.")


def storage_elsewhere(tensor_on: torch.device, storage_on: torch.device) -> RuntimeError:
    return RuntimeError(
        f'Attempted to set the storage of a tensor on device "{tensor_on}" to a storage on different '
        f'device "{storage_on}".  This is no longer allowed; the devices must match.'
    )


def _set(machine: Machine, original: Function, target: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    source = args[0] if args else kwargs.get("source")
    # A tensor with no tag may have been made with the mode off, for any device.
    if isinstance(source, Tensor) and (here := tags.tag_of(target)) and (there := tags.tag_of(source)):
        operands = Operand(target, here), Operand(source, there)
        if here is not there:
            device = there if here is tags.CPU else here
            misplaced = tuple(operand for operand in operands if operand.device is not device)
            machine.refuse(Mismatch(storage_elsewhere(here, there), "set_", operands, misplaced, device))
    return original(target, *args, **kwargs)
