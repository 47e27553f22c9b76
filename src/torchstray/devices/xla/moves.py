"""Why a move to XLA replaces Parameters: a CPU tensor object cannot become an XLA one."""

from typing import Any

from torch import Tensor

from torchstray.compat.parameters import can_take_data, set_data
from torchstray.devices.backend import Function, Handler
from torchstray.devices.events import Mismatch, Operand
from torchstray.devices.machine import Machine


def handlers() -> dict[Function, Handler]:
    return {can_take_data: _can_take_data, set_data: _set_data}


def _differ_in_kind(machine: Machine, first: Tensor, second: Tensor) -> bool:
    return machine.is_accelerator(machine.locate(first)) != machine.is_accelerator(machine.locate(second))


def _can_take_data(machine: Machine, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return func(*args, **kwargs) and not _differ_in_kind(machine, *args, *kwargs.values())


def _set_data(machine: Machine, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if isinstance(args[1], Tensor) and _differ_in_kind(machine, *args):
        operands = tuple(Operand(tensor, machine.locate(tensor)) for tensor in args)
        error = RuntimeError(
            "Attempted to call `variable.set_data(tensor)`, but `variable` and `tensor` have incompatible "
            "tensor type."
        )
        misplaced = tuple(operand for operand in operands if not machine.is_accelerator(operand.device))
        machine.refuse(Mismatch(error, "data", operands, misplaced, machine.current))
    return func(*args)
