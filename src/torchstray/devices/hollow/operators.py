"""What sets one operator apart from another, when it comes to skipping it."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from torchstray.compat.operators import (
    defaults_of,
    describe,
    has_cpu_kernel,
    returns_tensors,
    takes_functions,
)
from torchstray.devices.operator_hook import OperatorCall
from torchstray.devices.placement import tensors_in


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_PASSING_NAMESPACES = names("profiler prim c10d _c10d_functional _c10d_functional_autograd")
_UNDECLARED_VIEWS = names("_unsafe_view unsafe_split unsafe_split_with_sizes unsafe_chunk set")
_READ_INTO_PYTHON = names("_local_scalar_dense equal allclose _nested_tensor_from_mask_left_aligned")
_CHECKS = names("_assert_async _linalg_check_errors")
_UNFILLED = names("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
_RANDOM_FACTORIES = names("rand randn rand_like randn_like normal")
_OVERWRITING = names("copy fill zero uniform normal random bernoulli exponential")
_GATHERING = names("index index_select gather take embedding")
_HEAVY = names(
    "mm addmm bmm baddbmm addbmm mv addmv convolution convolution_backward embedding _embedding_bag "
    "_cdist_forward _euclidean_dist _trilinear mkldnn_rnn_layer mkldnn_rnn_layer_backward"
)
_HEAVY_PREFIXES = (
    "linalg_",
    "_linalg_",
    "_scaled_dot_product",
    "_transformer_",
    "_native_multi_head",
    "_fft_",
)
_UNTAGGED_POINTWISE = names("masked_fill floor_divide gelu softplus hardtanh leaky_relu elu rsub where")
_KEEPING_SIZE = names(
    "_local_scalar_dense _to_copy clone sum mean max min amax amin argmax argmin any all cumsum sort topk "
    "var std linalg_vector_norm _softmax _log_softmax native_layer_norm"
)
_PARTIAL = names("log log2 log10 log1p sqrt rsqrt pow div reciprocal acos asin atanh exp logit xlogy")


@dataclass(frozen=True, slots=True)
class Traits:
    name: str
    """Without its overload, or the underscore of an in-place form."""
    arguments: tuple[str, ...] = ()
    defaults: tuple[tuple[str, Any], ...] = ()
    written: tuple[int, ...] = ()
    """The positions in `arguments` of what it writes to."""
    passes: bool = False
    """Whether it touches no values, as a view does not."""
    is_pointwise: bool = False
    keeps_size: bool = False
    """Whether no result is larger than its largest operand."""
    is_heavy: bool = False
    """Whether its work grows faster than its operands, or it is where a model's arithmetic begins."""
    ignores_values: bool = False
    """Whether it takes only a shape or a dtype from its tensor, as `zeros_like` does."""
    gathers: bool = False
    """Whether it reads only a part of its first argument."""
    overwrites: bool = False
    leaves_unfilled: bool = False
    is_random_factory: bool = False
    is_partial: bool = False
    """Whether some finite arguments give NaN or infinity."""
    has_dynamic_shape: bool = False
    may_need_gpu: bool = False
    """Whether it has no CPU kernel, or is a library's, whose kernel may launch Triton."""

    def values_of(self, call: OperatorCall) -> dict[str, Any]:
        """The call's arguments by name."""
        return dict(self.defaults) | dict(zip(self.arguments, call.args, strict=False)) | dict(call.kwargs)

    def targets_of(self, call: OperatorCall) -> list[Tensor]:
        """The tensors that the call writes to."""
        given = len(call.args)
        return tensors_in(
            [call.args[at] if at < given else call.kwargs.get(self.arguments[at]) for at in self.written]
        )


@cache
def traits_of(operator: Any) -> Traits:
    if takes_functions(operator):
        return Traits(operator.name(), passes=True)
    described = describe(operator)
    name = described.name.partition(".")[0]
    name = name if name.endswith("__") else name.removesuffix("_")
    written = tuple(at for at, formal in enumerate(described.formals) if formal.written)
    is_view = operator.is_view or name in _UNDECLARED_VIEWS
    changes_layout = torch.Tag.inplace_view in operator.tags and name != "resize"
    is_query = not (written or returns_tensors(operator) or name in _READ_INTO_PYTHON | _CHECKS)
    passes = is_view or changes_layout or is_query or described.namespace in _PASSING_NAMESPACES
    return Traits(
        name,
        tuple(formal.name for formal in described.formals),
        defaults_of(operator),
        written,
        passes=passes,
        is_pointwise=name != "clone"
        and (torch.Tag.pointwise in operator.tags or name in _UNTAGGED_POINTWISE),
        keeps_size=name in _KEEPING_SIZE or (name in _OVERWRITING and bool(written)),
        is_heavy=name in _HEAVY or name.startswith(_HEAVY_PREFIXES) or described.namespace != "aten",
        ignores_values=name.endswith("_like") or name.startswith("new_"),
        gathers=name in _GATHERING,
        overwrites=name in _OVERWRITING or any(described.formals[at].keyword_only for at in written),
        leaves_unfilled=name in _UNFILLED,
        is_random_factory=name in _RANDOM_FACTORIES,
        is_partial=name in _PARTIAL or name.startswith("linalg_"),
        may_need_gpu=not passes and (described.namespace != "aten" or not has_cpu_kernel(operator)),
        has_dynamic_shape=torch.Tag.dynamic_output_shape in operator.tags,
    )
