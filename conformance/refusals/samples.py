"""Calls on one device, made from the samples with which torch tests its own operators."""

import random
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from conformance.refusals.extra_samples import EXTRA
from torchstray.selfcheck.outcomes import describe_error
from torchstray.selfcheck.refusal_probes import deterministic
from torchstray.selfcheck.trials import tensors_of

PLAIN = (
    *("bool", "uint8", "int8", "int16", "int32", "int64"),
    *("float16", "bfloat16", "float32", "float64", "complex32", "complex64", "complex128"),
)
MIXED = ("float16+float32", "bfloat16+float32")
"""The first floating tensor has the first dtype, and the others have the second."""
DTYPES = (*PLAIN, *MIXED)

# On the CPU these write past the end of a tensor, or crash, for some of the dtypes.
_UNSAFE = ("resize_", "resize_as_", "as_strided_scatter")


@dataclass(frozen=True)
class Sample:
    function: Callable[..., Any]
    inputs: tuple[tuple[Any, ...], dict[str, Any]]

    @property
    def key(self) -> str:
        """The same in every dtype, and in every version of torch that has this sample."""
        text = repr([list(self.inputs[1]), *map(_describe, tree_leaves(self.inputs))])
        return f"{zlib.crc32(text.encode()) % 2**20:05x}"

    @property
    def kind(self) -> tuple[Any, ...]:
        """Samples of one kind are unlikely to get different verdicts."""
        leaves = tree_leaves(self.inputs)
        sizes = {min(leaf.numel(), 2) for leaf in leaves if isinstance(leaf, torch.Tensor)}
        options = [leaf for leaf in leaves if isinstance(leaf, str | bool | None)]
        ranks = [leaf.dim() for leaf in leaves if isinstance(leaf, torch.Tensor)]
        return min(sizes, default=2), *self.inputs[1], *options, len(ranks), *ranks[:1]

    def attempt(self, device: str, is_deterministic: bool = False) -> str:
        """ "ok", or the first line of the error after "forward" or "backward"."""
        phase = "forward"
        try:
            args, kwargs = tree_map(lambda leaf: _copy_to(leaf, device), self.inputs)
            with deterministic(is_deterministic), warnings.catch_warnings(action="ignore"):
                result = self.function(*args, **kwargs | ({"device": device} if "device" in kwargs else {}))
                phase = "backward"
                if roots := [tensor for tensor in tensors_of(result) if tensor.requires_grad]:
                    torch.autograd.backward(roots, [root.detach() for root in roots])
        except Exception as error:
            return f"{phase} {describe_error(error)}"
        return "ok"


def operations() -> dict[str, Any]:
    from torch.testing._internal.common_methods_invocations import op_db

    return {op.full_name: op for op in op_db if op.name not in _UNSAFE} | {op.name: op for op in EXTRA}


def samples_of(op: Any, dtypes: str, most: int) -> Iterator[Sample]:
    """Made on the CPU, whatever OpInfo says of the dtype. They end where OpInfo cannot make the next one."""
    first, _, rest = dtypes.partition("+")
    dtype = getattr(torch, rest or first)
    needs_gradient = op.supports_autograd and (dtype.is_floating_point or dtype.is_complex)
    torch.default_generator.manual_seed(0)
    random.seed(0)
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        for made in islice(op.sample_inputs_func(op, "cpu", dtype, needs_gradient), most):
            inputs = (made.input, *made.args), made.kwargs
            if rest:
                inputs = _with_first_as(getattr(torch, first), inputs)
            if inputs:
                yield Sample(op.op, inputs)


def _with_first_as(dtype: torch.dtype, inputs: Any) -> Any:
    floating = [tensor for tensor in tensors_of(inputs) if tensor.is_floating_point()]
    if len(floating) < 2:
        return None
    return tree_map(lambda leaf: leaf.to(dtype) if leaf is floating[0] else leaf, inputs)


def _copy_to(leaf: Any, device: str) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return leaf
    return leaf.detach().to(device, copy=True).requires_grad_(leaf.requires_grad)


def _describe(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return tuple(leaf.shape)
    return leaf if isinstance(leaf, bool | str | None) else "other"
