"""The errors that a skipped operator would raise and its meta kernel does not: dtypes, and real indices."""

import re
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from torchstray.compat.backing import untyped_storage
from torchstray.devices.hollow.layouts import map_tensors
from torchstray.devices.hollow.operators import Traits, names
from torchstray.devices.operator_hook import OperatorCall
from torchstray.state.tags import CPU
from torchstray.state.values import values_in

_ABOUT_DTYPES = re.compile(
    r"dtype|scalar type|input type|result type|can't be cast|bool(ean)? (tensor|mask)|must be long"
    r"|not implemented for '(Long|Int|Short|Char|Byte|Bool)'",
    re.IGNORECASE,
)
_ABOUT_INDICES = re.compile(r"out of (range|bounds)|class values|non-negative", re.IGNORECASE)
_ABOUT_FLOATS = re.compile(
    r"between 0 and 1|probability|multinomial distribution|std >= 0|p_in >= 0|\bp to be in|non-finite|finite"
    r"|positive-definite|singular|converge|without overflow"
)
# Their kernels check their arguments well enough to be safe with operands that have one element each.
_TRIED_SMALL = names(
    "mm addmm bmm baddbmm addbmm mv addmv dot convolution native_layer_norm native_batch_norm embedding "
    "index index_put index_select index_add index_copy gather scatter scatter_add masked_scatter "
    "nll_loss_forward nll_loss2d_forward binary_cross_entropy _softmax _log_softmax mean var std "
    "linalg_vector_norm grid_sampler_2d mse_loss_backward smooth_l1_loss_backward huber_loss_backward"
)
_SIZES = frozenset({"normalized_shape", "groups"})


def is_dtype_error(error: Exception) -> bool:
    """Not a 16-bit kernel that the CPU lacks, since the device may have it."""
    return bool(_ABOUT_DTYPES.search(str(error)))


def may_come_from_stand_ins(error: Exception, call: OperatorCall) -> bool:
    """Whether a real kernel refused values that were made up."""
    made_up = [tensor for tensor in call.inputs if values_in(untyped_storage(tensor))]
    if _ABOUT_INDICES.search(str(error)):
        return "Dimension" not in str(error) and any(not tensor.is_floating_point() for tensor in made_up)
    return bool(made_up and _ABOUT_FLOATS.search(str(error)))


class DtypeChecks:
    """Meta kernels accept half times float, so the real kernel is tried once on operands of one element."""

    def __init__(self) -> None:
        self._accepted: set[Hashable] = set()

    def check(self, call: OperatorCall, traits: Traits) -> None:
        if traits.name not in _TRIED_SMALL:
            return
        key = (call.operator, call.kwargs.get("dtype"), *[tensor.dtype for tensor in call.inputs])
        if key in self._accepted:
            return
        args, kwargs = map_tensors(_one_element, call.args, call.kwargs)
        named = zip(traits.arguments, args, strict=False)
        args = [_ones(value) if name in _SIZES else value for name, value in named]
        try:
            call.operator(*args, **kwargs)
        except (RuntimeError, IndexError, ValueError) as error:
            if is_dtype_error(error):
                raise
        self._accepted.add(key)


def has_bad_index(name: str, call: OperatorCall) -> bool:
    """Whether a real token or label is beyond its table, which is a device-side assert on a GPU."""
    if name == "embedding":
        indices, count, ignored = call.args[1], call.args[0].shape[0], None
    elif name in ("nll_loss_forward", "nll_loss2d_forward") and call.args[0].dim() > 1:
        indices, count, ignored = call.args[1], call.args[0].shape[1], call.args[4]
    else:
        return False
    if values_in(untyped_storage(indices)):
        return False
    is_bad = (indices < 0) | (indices >= count)
    return bool((is_bad if ignored is None else is_bad & (indices != ignored)).any())


def _one_element(tensor: Tensor) -> Tensor:
    return torch.zeros([min(size, 1) for size in tensor.shape], dtype=tensor.dtype, device=CPU)


def _ones(value: Any) -> Any:
    return [1] * len(value) if isinstance(value, list) else 1
