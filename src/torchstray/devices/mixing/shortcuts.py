"""The mixes that correct programs make all the time, and that every accelerator accepts.

Judging a call operator by operator costs many times what a small call does, so these are known by sight.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchstray.devices.events import Operand
from torchstray.state.tags import CPU

_NAMES = ("add", "sub", "mul", "div")
_ARITHMETIC = frozenset(getattr(owner, name) for name in _NAMES for owner in (torch, Tensor))
_IN_PLACE = frozenset(getattr(Tensor, f"{name}_") for name in _NAMES)


def plainly_accepted(
    func: Callable[..., Any], args: Sequence[Any], operands: Sequence[Operand]
) -> torch.device | None:
    """The result's device, for arithmetic with a CPU scalar and for indexing with CPU indices."""
    first, *others = operands
    if not args or first.tensor is not args[0]:
        return None
    if func is Tensor.__getitem__:
        return first.device if all(index.device == CPU for index in others) else None
    if len(args) != 2 or len(others) != 1 or others[0].tensor is not args[1]:
        return None
    if (func in _ARITHMETIC or func in _IN_PLACE) and _is_cpu_scalar(others[0]):
        return first.device
    return others[0].device if func in _ARITHMETIC and _is_cpu_scalar(first) else None


def _is_cpu_scalar(operand: Operand) -> bool:
    return operand.device == CPU and operand.tensor.dim() == 0
