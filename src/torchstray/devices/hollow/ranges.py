"""What the results of a skipped operator would be like.

A program should follow its usual paths: losses are finite, probabilities valid, indices in range, and masks
neither empty nor full. Nothing here is a bound that a finding may rest on.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchstray.compat.backing import untyped_storage
from torchstray.devices.hollow.pages import LARGE, Layout
from torchstray.state.values import Hollow, Range, values_in

ACTIVATIONS = Range(-4, 4)
"""Wide enough that a softmax over them has a winner, and that a sigmoid passes any usual threshold."""
GRADIENTS = Range(-1e-3, 1e-3)
ZERO, ONE, UNIT = Range(0, 0), Range(1, 1), Range(0, 1)
_POSITIVE = Range(0.5, 1.5)
_SAMPLE = 4096

Rule = Callable[[dict[str, Any], Layout, int], Range]
"""It gets a call's arguments by name, and the layout and the position of one result."""


def range_of(value: Tensor | float) -> Range:
    """Of a large tensor of real floats, it is that of the first few, since the rest may be on disk."""
    if not isinstance(value, Tensor):
        return Range(value.real, value.real)
    if isinstance(values := values_in(untyped_storage(value)), Hollow):
        return values.range
    if value.is_complex() or (value.is_floating_point() and value.element_size() == 1):
        return ACTIVATIONS
    count = value.numel()
    if count >= (LARGE if value.is_floating_point() else 256 * LARGE):
        while value.dim() > 1 and value.numel() > _SAMPLE:
            value = value[0]
        value = value[:_SAMPLE]
    return _finite_range(value) if count else ZERO


def _finite_range(values: Tensor) -> Range:
    low, high = (each.item() for each in torch.aminmax(values if values.dtype.is_signed else values.long()))
    if math.isfinite(low) and math.isfinite(high):
        return Range(low, high)
    finite = values[values.isfinite()]
    return _finite_range(finite) if finite.numel() else ZERO


def union(ranges: Sequence[Range]) -> Range:
    if len(set(ranges)) == 1:
        return ranges[0]
    return Range(min(each.low for each in ranges), max(each.high for each in ranges))


def by_default(layout: Layout) -> Range:
    """An integer result is most often an index, and 0 is a valid one."""
    if layout.dtype is torch.bool:
        return UNIT
    return ACTIVATIONS if layout.dtype.is_floating_point or layout.dtype.is_complex else ZERO


def _always(like: Range) -> Rule:
    return lambda values, layout, position: like


def _among(*names: str) -> Rule:
    """For an operator that picks, copies or averages the values of these arguments."""

    def rule(values: dict[str, Any], layout: Layout, position: int) -> Range:
        if position:  # The places of the values that were picked.
            return _places(values, layout, position)
        given = [values[name] for name in names if values.get(name) is not None]
        parts = [part for value in given for part in (value if isinstance(value, list) else [value])]
        # A batch has hundreds of like parts.
        return union([range_of(part) for part in parts[:4] + parts[4:][-2:]])

    return rule


def _places(values: dict[str, Any], layout: Layout, position: int) -> Range:
    source, dim = values.get("self"), values.get("dim")
    if source is None or not source.dim() or layout.dtype is not torch.int64 or isinstance(dim, list):
        return by_default(layout)
    return Range(0, (source.numel() if dim is None else source.shape[dim]) - 1)


def _terms(values: dict[str, Any], layout: Layout) -> int:
    return int(values["self"].numel()) // max(layout.elements, 1)


def _near(middle: float, spread: float) -> Range:
    return Range(middle - spread, middle + spread)


def _mean(values: dict[str, Any], layout: Layout, position: int) -> Range:
    terms = range_of(values["self"])
    return _near(terms.mean, min(terms.mean - terms.low, terms.high - terms.mean) / 8)


def _sum(values: dict[str, Any], layout: Layout, position: int) -> Range:
    mean, count = _mean(values, layout, position), _terms(values, layout)
    return _near(mean.mean * count, (mean.high - mean.mean) * math.sqrt(count))


def _running_sum(values: dict[str, Any], layout: Layout, position: int) -> Range:
    terms = range_of(values["self"])
    total = terms.mean * layout.shape[values["dim"]]
    return Range(min(terms.low, total), max(terms.high, total))


def _extreme(*, is_high: bool) -> Rule:
    def rule(values: dict[str, Any], layout: Layout, position: int) -> Range:
        if position:
            return _places(values, layout, position)
        low, high, _ = range_of(values["self"])
        margin = (high - low) / max(min(_terms(values, layout), 4), 1) if layout.shape else 0
        return Range(high - margin, high) if is_high else Range(low, low + margin)

    return rule


def _softmax(values: dict[str, Any], layout: Layout, position: int) -> Range:
    return Range(0, 1, max(layout.shape[values["dim"]] - 1, 1) if layout.shape else 1)


def _log_softmax(values: dict[str, Any], layout: Layout, position: int) -> Range:
    return Range(-2 * math.log(layout.shape[values["dim"]] if layout.shape else 1), 0)


def _negative_log_likelihood(values: dict[str, Any], layout: Layout, position: int) -> Range:
    count = values["target"].numel()
    if position:  # The total weight, which backward divides by.
        return Range(count, count)
    loss = abs(range_of(values["self"]).mean) * (count if values["reduction"] == 2 else 1)
    return _near(loss, loss / 8)


def _any(values: dict[str, Any], layout: Layout, position: int) -> Range:
    """In doubt the answer is no, since a lone `any()` most often guards an error."""
    low, high, _ = range_of(values["self"])
    if low > 0 or high < 0:
        return ONE
    return ZERO if low == high or not layout.shape else UNIT


def _all(values: dict[str, Any], layout: Layout, position: int) -> Range:
    """In doubt the answer is yes, since an `all()` is most often asserted."""
    return ZERO if range_of(values["self"])[:2] == (0, 0) else ONE


def _integers(values: dict[str, Any], layout: Layout, position: int) -> Range:
    low, end = values.get("low") or values.get("from") or 0, values.get("high") or values.get("to")
    return Range(low, end - 1) if isinstance(end, int) else UNIT


def _normal(values: dict[str, Any], layout: Layout, position: int) -> Range:
    mean, deviation = range_of(values.get("mean", 0)), range_of(values.get("std", 1)).high
    return Range(mean.low - 2 * deviation, mean.high + 2 * deviation)


def _normalized(values: dict[str, Any], layout: Layout, position: int) -> Range:
    return _POSITIVE if position else Range(-2, 2)


def _each(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


RULES: dict[str, Rule] = {
    **_each("zeros zeros_like new_zeros zero empty empty_like empty_strided new_empty", _always(ZERO)),
    **_each("ones ones_like new_ones", _always(ONE)),
    **_each("rand rand_like bernoulli eye multilabel_margin_loss_forward", _always(UNIT)),
    **_each("full full_like new_full fill", _among("fill_value", "value")),
    **_each("randn randn_like normal", _normal),
    **_each("randint randint_like random", _integers),
    **_each(
        "arange linspace",
        lambda values, *_: union([range_of(values.get("start", 0)), range_of(values["end"])]),
    ),
    "randperm": lambda values, *_: Range(0, values["n"] - 1),
    "uniform": _among("from", "to"),
    "copy": _among("src"),
    **_each("cat stack", _among("tensors")),
    **_each(
        "_to_copy clone index index_select gather take masked_select flip roll repeat tril triu "
        "topk sort median kthvalue mode cummax cummin pixel_shuffle pixel_unshuffle im2col "
        "avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d max_pool2d_with_indices "
        "max_pool3d_with_indices adaptive_max_pool2d reflection_pad1d reflection_pad2d replication_pad2d "
        "upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact2d "
        "upsample_linear1d upsample_bilinear2d _upsample_bilinear2d_aa upsample_bicubic2d "
        "_upsample_bicubic2d_aa upsample_trilinear3d grid_sampler_2d native_dropout",
        _among("self", "input"),
    ),
    **_each(
        "constant_pad_nd index_put _index_put_impl index_copy index_fill scatter masked_scatter "
        "slice_scatter select_scatter",
        _among("self", "value", "values", "source", "src"),
    ),
    **_each("argmax argmin", _places),
    "multinomial": lambda values, *_: Range(0, values["self"].shape[-1] - 1),
    **_each("max amax", _extreme(is_high=True)),
    **_each("min amin", _extreme(is_high=False)),
    "aminmax": lambda values, layout, position: _extreme(is_high=bool(position))(values, layout, 0),
    "mean": _mean,
    **_each("sum nansum", _sum),
    "cumsum": _running_sum,
    "count_nonzero": lambda values, layout, _: Range(1, _terms(values, layout)),
    "any": _any,
    "all": _all,
    **_each("_softmax _safe_softmax", _softmax),
    "_log_softmax": _log_softmax,
    **_each("nll_loss_forward nll_loss2d_forward", _negative_log_likelihood),
    **_each("native_layer_norm native_batch_norm native_group_norm _fused_rms_norm", _normalized),
    **_each(
        "mse_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits "
        "soft_margin_loss multi_margin_loss _ctc_loss norm linalg_vector_norm var std var_mean std_mean "
        "dist _cdist_forward _euclidean_dist _pdist_forward logsumexp exponential histc prod",
        _always(_POSITIVE),
    ),
}
"""By the operator's name, without the underscore of an in-place form. Pointwise operators need no entry."""
