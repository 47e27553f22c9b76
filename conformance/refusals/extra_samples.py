"""Common calls that OpInfo has no sample of, or none among its first, in the form of its operations."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn import functional as F


@dataclass(frozen=True)
class Operation:
    name: str
    op: Callable[..., Any]
    make: Callable[[torch.dtype, bool], tuple[Any, ...]]
    """Gives the arguments in a dtype, with gradients or without."""
    supports_autograd = True
    variant_test_name = ""

    def sample_inputs_func(
        self, _op: object, _device: str, dtype: torch.dtype, has_gradient: bool
    ) -> list[Any]:
        first, *rest = self.make(dtype, has_gradient)
        return [SimpleNamespace(input=first, args=rest, kwargs={})]


def _graph(dtype: torch.dtype, has_gradient: bool) -> tuple[Any, ...]:
    return torch.eye(3).to(dtype).to_sparse(), torch.ones(3, 2, dtype=dtype, requires_grad=has_gradient)


def _bags(dtype: torch.dtype, has_gradient: bool) -> tuple[Any, ...]:
    return torch.ones(3, 2, dtype=dtype, requires_grad=has_gradient), torch.zeros(2, 2, dtype=torch.int64)


def _embedding_bag(mode: str) -> Operation:
    return Operation(
        f"embedding_bag_{mode}", lambda weight, bags: F.embedding_bag(bags, weight, mode=mode), _bags
    )


EXTRA = (
    Operation("sparse_mm_of_coo", torch.sparse.mm, _graph),
    Operation("mm_of_coo", torch.mm, _graph),
    *map(_embedding_bag, ("sum", "mean", "max")),
)
