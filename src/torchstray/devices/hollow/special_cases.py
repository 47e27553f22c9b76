"""Operators that no meta kernel can answer for, because their result or its shape depends on values."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchstray.compat.backing import dense_storage
from torchstray.devices.hollow.layouts import dense_layout, map_tensors
from torchstray.devices.hollow.operators import Traits
from torchstray.devices.hollow.pages import LARGE
from torchstray.devices.hollow.ranges import UNIT, range_of
from torchstray.devices.hollow.stand_ins import made_up_in, readable
from torchstray.devices.operator_hook import OperatorCall
from torchstray.devices.placement import tensors_in
from torchstray.state.tags import CPU
from torchstray.state.values import Range, has_real_values

MOST_MADE_UP = 64 * LARGE
"""The most stand-ins that are made for one operand, where the real kernel has to run."""
_MOST_BOXES = 2000
_PRODUCTS = ("mm", "addmm", "_sparse_addmm", "mv", "bmm")
_MASKS = (torch.bool, torch.uint8)

Run = Callable[[OperatorCall], Any]
SpecialCase = Callable[[OperatorCall, Run], Any]
"""It gets a call with values that are not all real, and the usual way to run a call."""


def _gives(value: object) -> SpecialCase:
    return lambda call, run: value


def _is_all_true(call: OperatorCall, run: Run) -> Tensor:
    """Distributions check their arguments with it."""
    return made_up_in(dense_layout(torch.bool, ()), Range(1, 1))


def _are_equal(call: OperatorCall, run: Run) -> Any:
    """In doubt yes, since it is most often asserted. Torch's C++ reads a lone bool with `equal`."""
    first, second = call.args[:2]
    return run(call) if first.dtype is torch.bool and first.numel() == 1 else first.shape == second.shape


def _equal_elements(call: OperatorCall, run: Run) -> Any:
    """Some prediction is right. With an accuracy of 0, a job would never save its best model."""
    result = run(call)
    is_scoring = (
        len(call.inputs) == 2
        and call.inputs[0].shape == call.inputs[1].shape
        and 1 < result.numel() < LARGE
        and result.dtype is torch.bool
        and any(has_real_values(each) and each.dtype is torch.int64 for each in call.inputs)
    )
    if is_scoring and not result.any():
        result[(0,) * result.dim()] = True
    return result


def _nonzero_of(mask: Tensor) -> Tensor:
    if mask.numel() <= MOST_MADE_UP or has_real_values(mask):
        return readable(mask).nonzero()
    low, high, _ = range_of(mask)
    count = mask.numel() * ((low != 0) + (high != 0)) // 2
    return made_up_in(dense_layout(torch.int64, (count, mask.dim())), Range(0, min(mask.shape) - 1))


def _nonzero(call: OperatorCall, run: Run) -> Any:
    return run(call) if call.args[0].numel() <= MOST_MADE_UP or call.kwargs else _nonzero_of(call.args[0])


def _index(call: OperatorCall, run: Run) -> Any:
    """A mask becomes the indices that it selects, from which the meta kernel can tell the result's shape."""
    source, given = call.args
    if source.numel() < LARGE or not any(index.dtype in _MASKS for index in tensors_in(given)):
        return run(call)
    indices: list[Tensor | None] = []
    for index in given:
        if index is None or index.dtype not in _MASKS:
            indices.append(index)
        elif index.shape == source.shape[len(indices) : len(indices) + index.dim()]:
            indices += _nonzero_of(index).unbind(1)
        else:
            return call.operator(*call.args)  # It raises the error about shapes.
    return run(replace(call, args=(source, indices), inputs=tensors_in((source, indices))))


def _masked_select(call: OperatorCall, run: Run) -> Any:
    source, mask = torch.broadcast_tensors(*call.args)
    if source.numel() < LARGE or call.kwargs or mask.dtype is not torch.bool:
        return run(call)
    return made_up_in(dense_layout(source.dtype, (len(_nonzero_of(mask)),)), range_of(source))


def _suppress_boxes(call: OperatorCall, run: Run) -> Any:
    """Its time grows with the square of their number, and stand-in scores let thousands through."""
    boxes, scores = (readable(each[:_MOST_BOXES]).float() for each in call.args[:2])
    return run(replace(call, args=(boxes, scores, *call.args[2:]), inputs=(boxes, scores), device=CPU))


def as_dense_product(call: OperatorCall, traits: Traits) -> OperatorCall | None:
    """For a product of a sparse matrix and a large dense one: the same call on dense stand-ins."""
    if traits.name not in _PRODUCTS or call.kwargs.get("out") is not None:
        return None
    sparse = [each for each in call.inputs if each.is_sparse or each.layout is torch.sparse_csr]
    others = [each for each in call.inputs if dense_storage(each) is not None]
    if (
        len(sparse) != 1
        or len(others) != len(call.inputs) - 1
        or all(each.numel() < LARGE for each in others)
    ):
        return None

    def dense(tensor: Tensor) -> Tensor:
        if tensor.layout is torch.strided:
            return tensor
        return made_up_in(dense_layout(tensor.dtype, ()), UNIT).expand(tensor.shape)

    args, kwargs = map_tensors(dense, call.args, call.kwargs)
    return replace(call, args=args, kwargs=kwargs, inputs=tensors_in(args))


SPECIAL_CASES: dict[str, SpecialCase] = {
    "_is_all_true": _is_all_true,
    "_assert_async": _gives(None),
    "_linalg_check_errors": _gives(None),
    # Otherwise a TransformerEncoder would go on with nested tensors, which cannot be hollow.
    "_nested_tensor_from_mask_left_aligned": _gives(False),
    "equal": _are_equal,
    "allclose": _are_equal,
    "eq": _equal_elements,
    "nonzero": _nonzero,
    "index": _index,
    "masked_select": _masked_select,
    "nms": _suppress_boxes,
}
"""By the operator's name."""
