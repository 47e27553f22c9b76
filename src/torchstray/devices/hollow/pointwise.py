"""The range of a pointwise operator's result, found by running its real kernel on a few values."""

import itertools
import math
from collections.abc import Hashable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchstray.devices.hollow.checks import is_dtype_error
from torchstray.devices.hollow.ranges import range_of
from torchstray.devices.operator_hook import OperatorCall
from torchstray.state.tags import CPU
from torchstray.state.values import Range

_WIDEST = 1e4
"""Ranges only ever widen, so a chain of products would soon overflow."""


class _Operand(NamedTuple):
    dtype: torch.dtype
    range: Range
    is_scalar: bool
    first_position: int
    """Of the same tensor among the operands, so that `x != x` is false."""


def pointwise_range(call: OperatorCall) -> Range | None:
    """None if the kernel cannot say. It raises what the real call would raise about dtypes."""
    identities = [id(tensor) for tensor in call.inputs]

    def described(value: Any) -> Hashable:
        if isinstance(value, Tensor):
            return _Operand(value.dtype, range_of(value), not value.dim(), identities.index(id(value)))
        return tuple(value) if isinstance(value, list) else value

    keywords = tuple((name, described(value)) for name, value in call.kwargs.items())
    return _probe(call.operator, keywords, *map(described, call.args))


@lru_cache(maxsize=4096, typed=True)
def _probe(operator: Any, keywords: tuple[tuple[str, Any], ...], *args: Any) -> Range | None:
    given = (*args, *(value for _, value in keywords))
    operands = {each.first_position: each for each in given if isinstance(each, _Operand)}
    numbers = [each for each in given if type(each) in (int, float)]
    points = itertools.product(*(_points(each.range, numbers) for each in operands.values()))
    columns = dict(zip(operands, zip(*points, strict=True), strict=True))

    def tensor(value: Any) -> Any:
        if not isinstance(value, _Operand):
            return value
        column = value.range.mean if value.is_scalar else columns[value.first_position]
        return torch.tensor(column, dtype=torch.float64, device=CPU).to(value.dtype)

    try:
        result = operator(*map(tensor, args), **{name: tensor(value) for name, value in keywords})
        low, high, _ = range_of(result[0] if isinstance(result, tuple) else result)
    except (RuntimeError, TypeError) as error:
        if is_dtype_error(error):
            raise
        return None
    widest = max(_WIDEST, *(abs(end) for each in operands.values() for end in each.range[:2]))
    if low == high or not isinstance(low, float):
        return Range(low, high)
    return Range(_rounded(max(low, -widest), math.ceil), _rounded(min(high, widest), math.floor))


def _points(like: Range, numbers: list[float]) -> list[float]:
    """The ends, the middle, and where something may change: at zero, and at a number it is compared with."""
    inside = (number for number in (0, *numbers) if like.low < number < like.high)
    return list({like.low, like.mean, like.high, *inside})


def _rounded(value: float, inwards: Any) -> float:
    """To ten bits, so that later operators meet the same ranges again."""
    fraction, exponent = math.frexp(value)
    return math.ldexp(inwards(fraction * 1024) / 1024, exponent)
