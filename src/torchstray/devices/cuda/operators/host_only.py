"""Methods that call a Python function on each element, which torch allows only on the CPU."""

from typing import Any

from torch import Tensor

from torchstray.devices.backend import Function, Handler
from torchstray.devices.calls import name_of, run
from torchstray.devices.events import Cause, RefusedCall
from torchstray.devices.machine import Machine


def handlers() -> dict[Function, Handler]:
    return dict.fromkeys((Tensor.apply_, Tensor.map_, Tensor.map2_), _elementwise_in_python)


def _elementwise_in_python(
    machine: Machine, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if machine.is_accelerator(device := machine.locate(args[0])):
        error = TypeError(f"{name_of(func)} is only implemented on CPU tensors")
        machine.refuse_call(RefusedCall(error, Cause.NO_KERNEL, name_of(func), args[:1], device))
    return run(machine, func, args, kwargs)
