"""`histc` takes integers on CUDA and not on the CPU. Mixtures of experts count their tokens with it."""

from typing import Any

import torch
from torch import Tensor

from torchstray.devices.backend import Function, Handler
from torchstray.devices.calls import run
from torchstray.devices.machine import Machine


def handlers() -> dict[Function, Handler]:
    return dict.fromkeys((torch.histc, Tensor.histc), _histc)


def _histc(machine: Machine, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def of_integers(values: Tensor, *rest: Any, **options: Any) -> Any:
        return func(values.double(), *rest, **options).to(values.dtype)

    on_gpu = bool(args) and machine.is_accelerator(machine.locate(args[0]))
    is_integral = on_gpu and not (args[0].is_floating_point() or args[0].is_complex())
    return run(machine, of_integers if is_integral and "out" not in kwargs else func, args, kwargs)
