"""MPS has no float64, and no tensor types with names."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchstray.devices.backend import Function
from torchstray.devices.calls import name_of
from torchstray.devices.events import Cause, RefusedCall
from torchstray.devices.handlers import moves
from torchstray.devices.machine import Machine
from torchstray.devices.operator_hook import OperatorHook, ProgramCall, Stage
from torchstray.devices.placement import place_of, tensors_in
from torchstray.state.tags import CPU

CONVERSIONS = (Tensor.to, Tensor.type_as)
"""No hook sees them change a dtype within the device."""

_MOVES = moves.handlers()
_DOUBLES = (torch.float64, torch.complex128)
_NO_FLOAT64 = (
    "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64. "
    "Please use float32 instead."
)


class Float64Hook(OperatorHook):
    """Refuses the call that first puts float64 on the device. What is computed from that is no new fault."""

    stage = Stage.CHECK

    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def wants_backward(self, roots: Sequence[Tensor]) -> bool:
        return False

    def run_call(self, call: ProgramCall, proceed: Callable[[], Any]) -> Any:
        result = proceed()
        _check(self._machine, call, result)
        return result


def checked_conversion(
    machine: Machine, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    result = _MOVES[func](machine, func, args, kwargs)
    if machine.is_accelerator(device := machine.locate(args[0])):
        _check(machine, ProgramCall(func, args, kwargs, device), result)
    return result


def checked_type(machine: Machine, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = args[1] if len(args) > 1 else kwargs.get("dtype")
    if isinstance(name, str) and name.startswith("torch.mps."):
        error = ValueError(f"invalid type: '{name}'")
        machine.refuse_call(RefusedCall(error, Cause.TYPE_NAME, "type", args[:1], machine.current))
    return _MOVES[func](machine, func, args, kwargs)


def _check(machine: Machine, call: ProgramCall, result: Any) -> None:
    made = [each for each in tensors_in((result,)) if each.dtype in _DOUBLES and place_of(each) is not CPU]
    if not made or made[0].is_meta:
        return
    operands = tensors_in((*call.args, *call.kwargs.values()))
    # The result of a move is among its operands too.
    earlier = (
        each for each in operands if each.dtype in _DOUBLES and (each is not made[0] or each is operands[0])
    )
    if not any(machine.is_accelerator(machine.locate(each)) for each in earlier):
        machine.refuse_call(
            RefusedCall(TypeError(_NO_FLOAT64), Cause.FLOAT64, name_of(call.func), made, call.device)
        )
