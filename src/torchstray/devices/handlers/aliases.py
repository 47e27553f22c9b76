"""`x.new(y)` and `torch.FloatTensor(y)` give a view of `y`, and refuse one on another type of device."""

import re
from typing import Any

import torch
from torch import Tensor

from torchstray.compat.storage import disable_torch_function
from torchstray.devices.backend import Function, Handler
from torchstray.devices.calls import run, run_with
from torchstray.devices.events import Operand
from torchstray.devices.handlers.moves import finish_transfer
from torchstray.devices.machine import Machine
from torchstray.state import tags
from torchstray.state.tags import CPU


def handlers() -> dict[Function, Handler]:
    return {Tensor.new: _new}


def aliased(
    machine: Machine, operation: str, source: Tensor, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """`source`, or a copy on `device` if the simulation carries on after refusing it."""
    found = machine.locate(source)
    if found.type == device.type or "meta" in (found.type, device.type) or _is_only_presumed(machine, source):
        return source
    with disable_torch_function():
        error = _wrong_options(dtype, device, source.dtype, found)
        machine.refuse_operand(error, operation, Operand(source, found), device)
        return finish_transfer(machine, operation, source, None, device)


def _new(machine: Machine, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    match (*args, *kwargs.values()):
        case Tensor() as like, Tensor() as source if not _is_only_presumed(machine, like):
            source = aliased(machine, "new", source, like.dtype, machine.locate(like))
            return run_with(machine, [source], func, (like, source), {})
    return run(machine, func, args, kwargs)


def _is_only_presumed(machine: Machine, tensor: Tensor) -> bool:
    return machine.thread.backward_device is not None and tags.tag_of(tensor) is None


def _wrong_options(
    dtype: torch.dtype, device: torch.device, found_dtype: torch.dtype, found: torch.device
) -> TypeError:
    """It spells dtypes as C++ does, so torch is made to write it, for two devices that are really there."""
    try:
        torch.empty(0, dtype=dtype, device="meta").new(torch.empty(0, dtype=found_dtype, device=CPU))
    except TypeError as error:
        names = {"meta": device.type, "cpu": str(found)}
        return TypeError(re.sub(r"(?<=device=)(meta|cpu)", lambda match: names[match[0]], str(error)))
    raise AssertionError("torch accepted a CPU tensor for a view on meta.")
