"""Made-up values for the small parts of hollow tensors that a program reads."""

import math
from functools import cache

import torch
from torch import Tensor

from torchstray.compat.backing import untyped_storage
from torchstray.compat.driver import BINDINGS
from torchstray.devices.hollow.pages import LARGE, Layout, hollow_tensor, new_seed
from torchstray.state.tags import CPU
from torchstray.state.values import STAND_IN, Hollow, Range, set_values, values_in

_PERIOD = 65_537
"""A prime, so that no common stride finds the same values again."""
_SEED_STEP = 40_503


def made_up(layout: Layout, values: Hollow) -> Tensor:
    """A new tensor: hollow if it is large, and otherwise filled with stand-ins."""
    if layout.elements >= LARGE:
        return hollow_tensor(layout, values)
    start = values.seed * _SEED_STEP % _PERIOD
    flat = _scaled(_noise()[start : start + layout.elements], values.range, layout.dtype)
    set_values(untyped_storage(flat), STAND_IN)
    return flat.as_strided_(layout.shape, layout.stride)


def made_up_in(layout: Layout, like: Range) -> Tensor:
    return made_up(layout, Hollow(like, new_seed()))


def readable(tensor: Tensor) -> Tensor:
    """`tensor`, or stand-ins for it if it is hollow. The same element has the same value in every view."""
    values = values_in(untyped_storage(tensor))
    if not isinstance(values, Hollow):
        return tensor
    offsets = torch.full((), int(tensor.storage_offset()) + values.seed * _SEED_STEP, device=CPU)
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        offsets = offsets.unsqueeze(-1) + torch.arange(size, device=CPU) * stride
    stand_ins = _scaled(_noise().take(offsets % _PERIOD), values.range, tensor.dtype)
    set_values(untyped_storage(stand_ins), STAND_IN)
    return stand_ins


@cache
def _noise() -> Tensor:
    """Uniform in [0, 1), from a generator of our own. It stands twice, so that any small run is one slice."""
    with torch.inference_mode(False):
        generator = BINDINGS.Generator().manual_seed(0)
        return torch.rand(_PERIOD, generator=generator, dtype=torch.float64, device=CPU).repeat(2)


def _scaled(noise: Tensor, like: Range, dtype: torch.dtype) -> Tensor:
    if like.low == like.high:
        return torch.full(noise.shape, like.low, dtype=torch.float64, device=CPU).to(dtype)
    noise = noise if like.skew == 1 else noise**like.skew
    if dtype.is_floating_point or dtype.is_complex:
        most = torch.finfo(dtype).max
        low, high = max(like.low, -most), min(like.high, most)
        return (noise * (high - low)).add_(low).to(dtype)
    low, high = math.trunc(like.low), math.trunc(like.high)
    return (noise * (high - low + 1)).floor_().add_(low).to(dtype)
