"""Operators that the CPU takes apart into many, and that CUDA runs as one or two."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torchstray.compat.kernels import attention_flops
from torchstray.compat.operators import RECURRENT_OVERLOADS


@dataclass(frozen=True)
class FusedOpCost:
    ops: int = 1
    syncs: int = 0
    flops: int = 0
    backward_flops: int | None = None
    """Backward then counts as one kernel. None if the CPU's backward launches what CUDA's does."""
    by_cudnn: bool = False


def _attention(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> FusedOpCost:
    forward, backward = attention_flops(query, key, value)
    return FusedOpCost(flops=forward, backward_flops=backward)


def _recurrent(tokens: Tensor, *others: Any) -> FusedOpCost:
    """torch has no formula for it. Each token is multiplied once by each matrix of weights."""
    weights = next(other for other in reversed(others) if isinstance(other, list | tuple))
    flops = 2 * tokens.shape[:-1].numel() * sum(weight.numel() for weight in weights if weight.dim() == 2)
    return FusedOpCost(flops=flops, backward_flops=2 * flops, by_cudnn=True)


def _one_hot(labels: Tensor, classes: int = -1) -> FusedOpCost:
    """The CPU reads the labels' range to check it. CUDA reads it only to learn the number of classes."""
    return FusedOpCost(ops=3, syncs=1) if classes == -1 else FusedOpCost(ops=2)


FUSED_COSTS: dict[str, Callable[..., FusedOpCost]] = {
    "dropout": lambda *_: FusedOpCost(),
    "one_hot": _one_hot,
    "scaled_dot_product_attention": _attention,
    **dict.fromkeys(RECURRENT_OVERLOADS, _recurrent),
}
"""By the operator's name. Each takes its positional arguments."""
