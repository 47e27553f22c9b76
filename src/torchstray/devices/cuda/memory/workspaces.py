"""The temporary memory that CUDA's kernels take inside one operator, where no hook can see it.

Each rule was read off torch's CUDA build on the null driver, except for cuDNN's, which is an allowance.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor

from torchstray.devices.cards import GpuSpec
from torchstray.devices.operator_hook import OperatorCall

_MIB = 2**20
_WARP, _THREADS_A_BLOCK = 32, 512
_MOST_INDICES_WITHOUT_SORTING = 3072
_LONGEST_SORT_IN_PLACE = 4096
_FEWEST_ROWS_SORTED_APART = 128
_LARGEST_CUDNN_WORKSPACE = 2**30

CUBLAS_OPERATORS = frozenset(
    {"addbmm", "addmm", "addmv", "baddbmm", "bmm", "dot", "mm", "mv", "_addmm_activation", "_scaled_mm"}
    | {"_native_multi_head_attention", "_transformer_encoder_layer_fwd"}
)


@dataclass(frozen=True)
class Workspace:
    """Sizes in bytes. All of it is freed when the operator returns."""

    earlier: Sequence[int] = ()
    """Allocated and freed before all the rest."""
    copies: Sequence[int] = ()
    """Allocated before the results."""
    buffers: Sequence[int] = ()
    """Allocated after them."""
    is_optional: bool = False
    """Whether the kernel does without, if there is no room."""


WorkspaceRule = Callable[[OperatorCall, Sequence[Tensor], GpuSpec], Workspace]
"""It gets the call, its results and the card."""


def cublas_workspace(card: GpuSpec) -> int:
    """It is allocated once for each thread that multiplies matrices, and never freed."""
    return 32 * _MIB if card.major >= 9 else 8 * _MIB + 128 * 1024


def _copies_of(tensors: Iterable[Tensor]) -> list[int]:
    return [tensor.nbytes for tensor in tensors if not tensor.is_contiguous()]


def _needs_contiguous(call: OperatorCall, results: Sequence[Tensor], card: GpuSpec) -> Workspace:
    return Workspace(copies=_copies_of(call.inputs))


def _softmax_backward(call: OperatorCall, results: Sequence[Tensor], card: GpuSpec) -> Workspace:
    return Workspace(buffers=[call.inputs[1].nbytes])  # The gradient times the output.


def _matrix_product(call: OperatorCall, results: Sequence[Tensor], card: GpuSpec) -> Workspace:
    return Workspace(buffers=[matrix.nbytes for matrix in call.inputs[-2:] if not _suits_cublas(matrix)])


def _suits_cublas(matrix: Tensor) -> bool:
    (rows, columns), (row_step, column_step) = matrix.shape[-2:], matrix.stride()[-2:]
    by_rows = (column_step == 1 or columns == 1) and (row_step >= columns or rows == 1)
    by_columns = (row_step == 1 or rows == 1) and (column_step >= rows or columns == 1)
    return by_rows or by_columns


def _reduction(values_kept: int) -> WorkspaceRule:
    """For a reduction that keeps so many running values for each result, as a variance keeps four."""

    def rule(call: OperatorCall, results: Sequence[Tensor], card: GpuSpec) -> Workspace:
        source, outputs = call.inputs[0], results[0].numel()
        dims = _optional_argument(call, 1)
        widened = [] if source.is_floating_point() else [8 * source.numel() * (source.dtype != torch.int64)]
        if not isinstance(dims, list | tuple) or not dims or not outputs or not source.dim():
            return Workspace(buffers=widened)
        if any(source.stride()[dim] <= 1 and source.shape[dim] > 1 for dim in dims):
            return Workspace(buffers=widened)
        staged = _staged_values(outputs, source.numel() // outputs, card)
        return Workspace(buffers=[*widened, staged * values_kept * max(source.element_size(), 4)])

    return rule


def _staged_values(outputs: int, inputs_each: int, card: GpuSpec) -> int:
    """How many partial sums the thread blocks pass on, when several of them share each long column.

    The gradient of a bias is such a sum.
    """
    vector = next(width for width in (4, 2, 1) if outputs % width == 0)
    threads, columns = _THREADS_A_BLOCK // vector, _floor_power_of_two(outputs // vector)
    height = min(_floor_power_of_two(max(inputs_each, 1)), threads // min(columns, _WARP))
    width = min(columns, threads // height)
    each, grid = _ceil_div(inputs_each, height), _ceil_div(outputs // vector, width)
    wanted = card.multi_processor_count * (card.max_threads_per_multi_processor // (width * height))
    if each < 256 or grid > wanted:
        return 0
    blocks = max(min(_ceil_div(wanted, grid), _ceil_div(each, 16)), _ceil_div(each, 256))
    return outputs * blocks * width * vector if blocks > 1 else 0


def _floor_power_of_two(number: int) -> int:
    return 1 << (number.bit_length() - 1)


def _ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def _elementwise_loss(count: int) -> WorkspaceRule:
    """For a loss that makes `count` tensors like its input, before it reduces them."""
    return lambda call, results, card: Workspace(buffers=[call.inputs[0].nbytes] * count)


def _embedding_backward(call: OperatorCall, results: Sequence[Tensor], card: GpuSpec) -> Workspace:
    gradient, indices = call.inputs
    rows, width = results[0].shape
    if indices.numel() <= _MOST_INDICES_WITHOUT_SORTING:
        return Workspace(copies=_copies_of([gradient]))
    partial_sums = indices.numel() // 10 + min(indices.numel(), rows)
    buffer = partial_sums * width * max(gradient.element_size(), 4)
    return Workspace(copies=_copies_of([gradient]), buffers=[buffer])


def _sort(call: OperatorCall, results: Sequence[Tensor], card: GpuSpec) -> Workspace:
    source = call.inputs[0]
    dim = call.kwargs.get("dim", call.args[1] if len(call.args) > 1 else -1)
    if not source.dim() or source.size(dim) <= _LONGEST_SORT_IN_PLACE:
        return Workspace()
    pairs = 8 * source.numel()
    if source.numel() // source.size(dim) >= _FEWEST_ROWS_SORTED_APART:
        return Workspace(buffers=[pairs, pairs + source.nbytes])
    return Workspace(buffers=[pairs, pairs, source.nbytes, pairs + source.nbytes])


def _encoder_layer(call: OperatorCall, results: Sequence[Tensor], card: GpuSpec) -> Workspace:
    """The whole layer, at inference: its attention, and then its feed-forward part."""
    width, heads, first_weight, mask = call.args[1], call.args[2], call.args[14], _optional_argument(call, 18)
    tokens = call.inputs[0].nbytes
    feed_forward = [tokens, tokens * first_weight.size(0) // width]
    attention = [3 * tokens, tokens, tokens if mask is None else _scores(call.inputs[0], heads)]
    return Workspace(earlier=attention, copies=feed_forward)


def _multi_head_attention(call: OperatorCall, results: Sequence[Tensor], card: GpuSpec) -> Workspace:
    query, heads = call.args[0], call.args[4]
    is_fused = _optional_argument(call, 9) is None and _optional_argument(call, 10) is False
    return Workspace(copies=[3 * query.nbytes, query.nbytes if is_fused else _scores(query, heads)])


def _scores(tokens: Tensor, heads: int) -> int:
    return prod(tokens.shape[:-1]) * tokens.size(-2) * heads * tokens.element_size()


def _optional_argument(call: OperatorCall, index: int) -> Any:
    return call.args[index] if index < len(call.args) else None


def _convolution(call: OperatorCall, results: Sequence[Tensor], card: GpuSpec) -> Workspace:
    """cuDNN's choice cannot be known. Its kernels for tensor cores copy every operand to channels-last."""
    is_backward = call.operator is torch.ops.aten.convolution_backward.default
    operands = call.inputs[:3] if is_backward else [*call.inputs[:2], results[0]]
    weight, groups = call.inputs[1 + is_backward], call.args[8 + is_backward]
    is_depthwise = groups > 1 and weight.size(1) == 1
    size = 0 if is_depthwise else sum(tensor.nbytes for tensor in operands if tensor.is_contiguous())
    return Workspace(buffers=[min(size, _LARGEST_CUDNN_WORKSPACE)], is_optional=True)


WORKSPACE_RULES: dict[str, WorkspaceRule] = {
    **dict.fromkeys(("_softmax", "_log_softmax", "_log_softmax_backward_data"), _needs_contiguous),
    **dict.fromkeys(("native_layer_norm", "native_layer_norm_backward"), _needs_contiguous),
    **dict.fromkeys(("mm", "addmm", "bmm", "baddbmm"), _matrix_product),
    **dict.fromkeys(("sum", "mean", "amax", "amin"), _reduction(1)),
    **dict.fromkeys(("var", "std", "var_mean", "std_mean"), _reduction(4)),
    **dict.fromkeys(("mse_loss", "smooth_l1_loss", "huber_loss", "logsumexp"), _elementwise_loss(1)),
    **dict.fromkeys(("convolution", "convolution_backward"), _convolution),
    "binary_cross_entropy": _elementwise_loss(1),
    "binary_cross_entropy_with_logits": _elementwise_loss(2),
    "embedding_dense_backward": _embedding_backward,
    "sort": _sort,
    "_native_multi_head_attention": _multi_head_attention,
    "_softmax_backward_data": _softmax_backward,
    "_transformer_encoder_layer_fwd": _encoder_layer,
}
"""By the operator's name. They are asked only about dense tensors."""
