"""What two calls of the program must share to come down to the same operators with the same dtypes."""

import sys
from bisect import bisect_left
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchstray.compat.backing import PLAIN_TYPES

_LIMITS = (torch.finfo(torch.float16).max, torch.finfo(torch.bfloat16).max, sys.float_info.max)
_FULL_PRECISION = frozenset({torch.float32, torch.float64, torch.complex64, torch.complex128})
_WITHOUT_DTYPE = frozenset({int, float, bool, type(None), str, slice, type(...), torch.device, torch.Size})
_LONG_LIST = 8


def has_full_precision(values: Iterable[Any]) -> bool:
    """Whether every tensor among `values` is of 32 or 64 bits of floating point, and no dtype is named."""
    for value in values:
        kind = type(value)
        if kind in PLAIN_TYPES:
            if value.dtype not in _FULL_PRECISION:
                return False
        elif kind not in _WITHOUT_DTYPE and not _is_full_precision(value):
            return False
    return True


def _is_full_precision(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return has_full_precision(value)
    # A tensor subclass may answer with code of its own, so it is not asked.
    return not isinstance(value, torch.dtype)


def signature_of(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], backend: str) -> Hashable:
    """It has no sizes, so a loop has a few signatures however its batches vary."""
    return (
        func,
        *map(_part, args),
        *kwargs,
        *map(_part, kwargs.values()),
        torch.is_grad_enabled(),
        torch.get_deterministic_debug_mode(),
        torch.is_autocast_enabled(backend) and torch.get_autocast_dtype(backend),
    )


def _part(value: Any) -> object:
    kind = type(value)
    if kind in PLAIN_TYPES:
        return value.dtype, value.ndim, value.requires_grad, value.numel() == 0
    if kind is int or kind is float:
        # Composite operators take short cuts for 0 and 1, and a large number may overflow.
        return kind, value == 0, value == 1, bisect_left(_LIMITS, abs(value))
    if kind is str:
        return str(value)
    if isinstance(value, list | tuple):
        return frozenset(map(_part, value)) if len(value) > _LONG_LIST else tuple(map(_part, value))
    return value if kind is bool or kind is torch.dtype else Tensor if isinstance(value, Tensor) else kind
