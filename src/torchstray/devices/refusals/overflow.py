"""A number that a 16-bit tensor cannot hold, as in `scores.masked_fill(mask, -1e9)`."""

import math
from dataclasses import replace

import torch

from torchstray.compat.operators import arguments_by_name
from torchstray.devices.operator_hook import OperatorCall
from torchstray.devices.refusals.facts import dtype_name
from torchstray.devices.refusals.table import SCALAR_TYPES
from torchstray.devices.refusals.widening import SIXTEEN_BIT

FILLS = {
    **dict.fromkeys(("fill", "masked_fill", "index_fill", "scatter", "constant_pad_nd"), "value"),
    **dict.fromkeys(("full", "full_like", "new_full"), "fill_value"),
    "scalar_tensor": "s",
}
"""The families of operators that write one number, each with the name of that argument."""
CLAMPS = frozenset({"clamp", "clamp_min", "clamp_max", "hardtanh"})
"""A GPU compares with their bounds in float32, where the CPU first converts those to 16 bits."""


def overflow_in(call: OperatorCall, family: str) -> tuple[float, torch.dtype] | None:
    """The number that does not fit, and the dtype that it does not fit in."""
    arguments = arguments_by_name(call.operator, call.args, call.kwargs)
    value = arguments.get(FILLS[family])
    dtype = arguments.get("dtype") or (call.inputs[0].dtype if call.inputs else None)
    if dtype not in SIXTEEN_BIT or not isinstance(value, int | float):
        return None
    return (value, dtype) if torch.finfo(dtype).max < abs(value) < math.inf else None


def overflow_error(dtype: torch.dtype) -> RuntimeError:
    return RuntimeError(
        f"value cannot be converted to type c10::{SCALAR_TYPES[dtype_name(dtype)]} without overflow"
    )


def saturated(call: OperatorCall, value: float, dtype: torch.dtype) -> OperatorCall:
    """The call with the nearest number that fits."""
    nearest = math.copysign(torch.finfo(dtype).max, value)
    return replace(call, args=[nearest if argument is value else argument for argument in call.args])
