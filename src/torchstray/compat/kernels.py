"""Seeing the kernels that a call comes down to, and what torch knows of their cost."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.utils import flop_counter

from torchstray.compat.internals import Internal
from torchstray.compat.spare_keys import SpareKey

PRINT_TENSOR = Internal("torch._tensor_str", "_str", "`repr`, `str` and `print` of a tensor all end here.")
CALL_MODULE = Internal(
    "torch.nn", "Module._call_impl", "A global forward hook would make `torch.compile` print a warning."
)

# A dispatch mode is below autograd, which takes composite operators apart. The keys of autocast are above
# it. This one belongs to a backend that nobody has, and comes after the one in `compat.autocast`.
_KEY = SpareKey("AutocastIPU")

composite_hooks_registered = _KEY.registered
intercept_composite_ops = _KEY.switched_on_for


def unseen_by_dispatch_modes() -> AbstractContextManager[object]:
    context: AbstractContextManager[object] = torch._C._DisableTorchDispatch()
    return context


@cache
def parts_of(overload: Any) -> Callable[..., Any] | None:
    """The kernel that takes a composite operator apart. In inference mode, autograd is not there to do it."""
    key = DispatchKey.CompositeImplicitAutograd
    if not torch._C._dispatch_has_kernel(overload.name()):
        return None
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, overload.name())
    return partial(overload._op_dk, key) if has_kernel(key) and not has_kernel(DispatchKey.CPU) else None


def flops_of(overload: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> int:
    """By torch's formulas, which cover matrix products and convolutions, and those that users register."""
    formula = flop_counter.flop_registry.get(overload.overloadpacket)
    try:
        return int(formula(*args, **kwargs, out_val=result)) if formula else 0
    except (AssertionError, RuntimeError, TypeError, ValueError):
        # A formula is written for an operator's usual overload and for dense tensors.
        return 0


def attention_flops(query: Tensor, key: Tensor, value: Tensor) -> tuple[int, int]:
    """Forward and backward. torch has these formulas for CUDA's kernels only, and four dimensions."""
    queries, keys, values, outputs = (
        (1, prod(query.shape[:-2]), rows.shape[-2], columns.shape[-1])
        for rows, columns in ((query, query), (key, key), (value, value), (query, value))
    )
    return (
        flop_counter.sdpa_flop_count(queries, keys, values),
        flop_counter.sdpa_backward_flop_count(outputs, queries, keys, values),
    )


def allows_tf32(*, convolution: bool) -> bool:
    """The older `allow_tf32` flags raise an error when they are read in a program that sets the new ones."""
    backend = torch.backends.cudnn.conv if convolution else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    return bool(backend.fp32_precision == "tf32")
