"""On the device, its own autocast gives its dtypes, and `torch.autocast("cpu")` does nothing."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchstray.compat.autocast import (
    Cast,
    casting,
    casts_registered,
    operators_listed_in,
    without_cpu_autocast,
)
from torchstray.compat.patching import Patch
from torchstray.devices.backend import Function
from torchstray.devices.events import Cause, RefusedCall
from torchstray.devices.machine import Machine
from torchstray.devices.operator_hook import OperatorHook
from torchstray.devices.placement import place_of, tensors_in
from torchstray.devices.replacing import around

Casts = Callable[[Machine], dict[str, Cast]]
"""Gives the cast of each aten operator that has one."""


def autocast_patch(backend: str, casts: Casts, *hooks: OperatorHook) -> Patch:
    """`hooks` are added with the casts."""
    reason = "Autocast is set up when it is first used."
    return around(torch, "set_autocast_enabled", partial(_set_enabled, casts, hooks), reason, backend=backend)


def listed_casts(machine: Machine) -> dict[str, Cast]:
    """The casts that torch's header lists, from which each backend differs a little."""
    # Asking for a float32 result, as the second list does, is the same as giving float32 arguments.
    full = (*operators_listed_in("AT_FORALL_FP32"), *operators_listed_in("AT_FORALL_FP32_SET_OPT_DTYPE"))
    return {
        **dict.fromkeys(operators_listed_in("AT_FORALL_LOWER_PRECISION_FP"), partial(to_lower, machine)),
        **dict.fromkeys(full, to_float32),
        **dict.fromkeys(("softmax.int", "log_softmax.int"), _softmax_in_float32),
        **dict.fromkeys(operators_listed_in("AT_FORALL_PROMOTE"), partial(_to_widest, machine)),
    }


def to_lower(machine: Machine, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return _cast_all(args, torch.get_autocast_dtype(machine.backend.name))


def to_float32(args: tuple[Any, ...]) -> tuple[Any, ...]:
    return _cast_all(args, torch.float32)


def _set_enabled(
    casts: Casts,
    hooks: Sequence[OperatorHook],
    machine: Machine,
    original: Function,
    /,
    *args: Any,
    **kwargs: Any,
) -> None:
    original(*args, **kwargs)
    if torch.is_autocast_enabled(machine.backend.name) or torch.is_autocast_enabled("cpu"):
        with machine.lock:
            if _autocast not in machine.wrappers:
                machine.cleanup.enter_context(casts_registered(casts(machine)))
                machine.wrap_calls(_autocast)
                for hook in hooks:
                    machine.hooks.add(hook)


def _autocast(machine: Machine, device: torch.device, call: Callable[[], Any]) -> Any:
    if torch.is_autocast_enabled("cpu"):
        call = partial(without_cpu_autocast, call)
    return casting(call) if torch.is_autocast_enabled(machine.backend.name) else call()


def _softmax_in_float32(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """It is asked for a float32 result, unless it was given a dtype, as by `cross_entropy`."""
    return (*args, torch.float32) if len(args) == 2 and _is_cast(args[0]) else args


def _cast_all(args: tuple[Any, ...], dtype: torch.dtype) -> tuple[Any, ...]:
    """From the last to the first, as torch does. The order decides where the gaps in memory are."""
    return tuple(reversed([_cast(value, dtype) for value in reversed(args)]))


def _to_widest(machine: Machine, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """torch goes through the operands in order, and cannot rank float16 against bfloat16."""
    lower = torch.get_autocast_dtype(machine.backend.name)
    operands = [tensor for tensor in tensors_in(args) if _is_cast(tensor)]
    other = next((tensor for tensor in operands if tensor.dtype is not lower), None)
    if other is None:
        return args
    if other.dtype is not torch.float32:
        error = RuntimeError("Unexpected floating ScalarType in at::autocast::prioritize")
        device = place_of(other) or machine.current
        reason = f"Autocast is set to {lower}, and does not choose between that and {other.dtype}."
        machine.refuse_call(RefusedCall(error, Cause.DTYPE, "autocast", [other], device, reason))
    return to_float32(args)


def _is_cast(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype is not torch.float64


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, Tensor):
        return value.to(dtype) if _is_cast(value) else value
    return [_cast(item, dtype) for item in value] if isinstance(value, list) else value
