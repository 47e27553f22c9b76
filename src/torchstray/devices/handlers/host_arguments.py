"""Calls with an argument or a result that is on the CPU, wherever the rest are."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchstray.compat.operators import (
    NESTED_FROM_SIZES,
    SHAPES_AS_TENSORS,
    pack_padded_sequence,
    pad_packed_sequence,
)
from torchstray.devices.backend import Function, Handler
from torchstray.devices.calls import name_of, run, run_on, run_with
from torchstray.devices.events import Operand
from torchstray.devices.handlers.moves import report_copy, type_name
from torchstray.devices.machine import Machine
from torchstray.devices.placement import tensors_in
from torchstray.state import tags
from torchstray.state.tags import CPU


@dataclass(frozen=True)
class _HostArgument:
    """The handler of a function whose second argument, if it is a tensor, must be on the CPU."""

    keyword: str
    complaint: Callable[[Operand], str]
    host_result: int | None = None
    """The position of a result that is on the CPU too."""

    def __call__(
        self, machine: Machine, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        argument = args[1] if len(args) > 1 else kwargs.get(self.keyword)
        if not isinstance(argument, Tensor):
            return run(machine, func, args, kwargs)
        operand = Operand(argument, tags.device_of(argument))
        if machine.is_accelerator(operand.device):
            machine.refuse_operand(RuntimeError(self.complaint(operand)), name_of(func), operand, CPU)
        inputs = [tensor for tensor in tensors_in((*args, *kwargs.values())) if tensor is not argument]
        result = run_with(machine, inputs, func, args, kwargs)
        if self.host_result is not None:
            tags.tag(result[self.host_result], CPU)
        return result


def _bad_lengths(lengths: Operand) -> str:
    scalar_type = type_name(lengths.tensor, CPU).removeprefix("torch.").removesuffix("Tensor")
    return (
        "'lengths' argument should be a 1D CPU int64 tensor, "
        f"but got {lengths.tensor.dim()}D {lengths.device} {scalar_type} tensor"
    )


_SPLIT_POINTS = _HostArgument(
    "tensor_indices_or_sections",
    lambda points: (
        f"tensor_split expected tensor_indices_or_sections to be on cpu, but it's on {points.device}"
    ),
)
_BATCH_SIZES = _HostArgument(
    "batch_sizes", lambda sizes: f"batch_sizes tensor should be on CPU, but got {sizes.device}"
)
_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


def handlers() -> dict[Function, Handler]:
    return {
        pack_padded_sequence: _HostArgument("lengths", _bad_lengths, host_result=1),
        pad_packed_sequence: _HostArgument("batch_sizes", _bad_lengths, host_result=1),
        torch.tensor_split: _SPLIT_POINTS,
        Tensor.tensor_split: _SPLIT_POINTS,
        **dict.fromkeys(_RECURRENT, _recurrent),
        **dict.fromkeys(SHAPES_AS_TENSORS, _on_host),
        **dict.fromkeys(NESTED_FROM_SIZES, _with_sizes),
        Tensor.numpy: _numpy,
    }


def _recurrent(machine: Machine, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    is_packed = len(args) > 3 and isinstance(args[3], list | tuple)
    return (_BATCH_SIZES if is_packed else run)(machine, func, args, kwargs)


def _on_host(machine: Machine, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return run_on(machine, CPU, func, args, kwargs)


def _with_sizes(machine: Machine, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return run_with(machine, args[:1], func, args, kwargs)


def _numpy(machine: Machine, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensor = args[0]
    device = tags.device_of(tensor)
    if not machine.is_accelerator(device):
        return func(*args, **kwargs)
    if not kwargs.get("force"):
        error = TypeError(
            f"can't convert {device} device type tensor to numpy. "
            "Use Tensor.cpu() to copy the tensor to host memory first."
        )
        machine.refuse_operand(error, "numpy", Operand(tensor, device), CPU)
    downloaded = tensor.detach().clone()
    tags.tag_new(downloaded, CPU)
    report_copy(machine, tensor, downloaded)
    return func(downloaded, **kwargs)
