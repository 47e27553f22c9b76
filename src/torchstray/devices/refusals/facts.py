"""The facts about one operator call on which a device's verdict can depend. None of them is a value."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from torchstray.compat.operators import arguments_by_name, describe
from torchstray.devices.placement import tensors_in

Facts = dict[str, str | int | bool]

_CHOICES = ("mode", "reduction")
"""How the names of integer arguments end if they choose among kernels, and are no size or dimension."""


@cache
def family_of(operator: Any) -> str:
    """The name that an operator shares with its overloads and its in-place form: `addmm` for `addmm_`."""
    return family_named(operator.name())


def family_named(full_name: str) -> str:
    """As `family_of`, for a name such as `aten::addmm_.out`."""
    name = full_name.removeprefix("aten::").partition(".")[0]
    return name if name.endswith("__") else name.removesuffix("_")


def facts_of(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Facts:
    """Such as `{"dtypes": "int64", "is_empty": False, "overload": "dim", "keepdim": True, ...}`."""
    arguments = arguments_by_name(operator, args, kwargs)
    tensors = tensors_in(arguments.values())
    facts: Facts = {
        "dtypes": _dtypes(tensors, arguments),
        "is_empty": any(tensor.numel() == 0 for tensor in tensors),
        "overload": describe(operator).name.partition(".")[2],
    }
    for name, value in arguments.items():
        if isinstance(value, bool | str) or (isinstance(value, int) and name.endswith(_CHOICES)):
            facts[name] = value
        elif value is None or isinstance(value, Tensor):
            facts[name] = "none" if value is None else "tensor"
    if "float" not in str(facts["dtypes"]) and "complex" not in str(facts["dtypes"]):
        # A Python float promotes integer tensors.
        facts["has_float"] = any(isinstance(value, float) for value in arguments.values())
    if tensors:
        facts["dimensions"] = tensors[0].dim()
    return facts


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _dtypes(tensors: Sequence[Tensor], arguments: Mapping[str, Any]) -> str:
    """The distinct dtypes in order, as in "float16 int64", and whatever else can lead to another kernel."""
    dtypes = [tensor.dtype for tensor in tensors]
    dtypes += (value for value in arguments.values() if isinstance(value, torch.dtype))
    words = [dtype_name(dtype) for dtype in dtypes]
    words += (str(tensor.layout) for tensor in tensors if tensor.layout is not torch.strided)
    return " ".join(dict.fromkeys(words))
