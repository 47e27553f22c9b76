"""Runs an operator in a dtype that the CPU has a kernel for, and casts its results back."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchstray.compat.operators import describe, map_leaves
from torchstray.devices.operator_hook import OperatorCall, Proceed
from torchstray.devices.placement import tensors_in

SIXTEEN_BIT = (torch.float16, torch.bfloat16)

WIDER = {**dict.fromkeys(SIXTEEN_BIT, torch.float32), torch.complex32: torch.complex64}
_POSITIONS = frozenset({"index", "indices", "target", "mask", "condition"})
"""Arguments that say where, and keep their dtype when the integers beside them become floats."""

_CAST = torch.ops.aten._to_copy.default
_COPY = torch.ops.aten.copy_.default


def run_wider(call: OperatorCall, proceed: Proceed) -> Any:
    """Every cast goes through `proceed` too, so that later hooks can skip it."""
    formals = describe(call.operator).formals
    names = [formal.name for formal in formals]
    given = dict(zip(names, call.args, strict=False)) | dict(call.kwargs)
    first = next((tensor.dtype for tensor in call.inputs if tensor.dtype in WIDER), None)
    narrow = first or (call.inputs[0].dtype if call.inputs else given["dtype"])
    wider = WIDER if narrow in WIDER else {narrow: torch.float64}

    def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
        result: Tensor = run_operator(call, proceed, _CAST, tensor, dtype=dtype)
        return result

    wide = {
        name: value if name in _POSITIONS and narrow not in WIDER else recast(value, wider, cast)
        for name, value in given.items()
    }
    args = [wide[name] for name in names[: len(call.args)]]
    kwargs = {name: wide[name] for name in call.kwargs}
    result = proceed(replace(call, args=args, kwargs=kwargs, inputs=tensors_in(wide.values())))

    written = {}
    for name in (formal.name for formal in formals if formal.written and formal.name in given):
        for target, source in zip(tensors_in([given[name]]), tensors_in([wide[name]]), strict=True):
            written[id(source)] = target
            if target is not source:
                run_operator(
                    call,
                    proceed,
                    _COPY,
                    target.resize_(source.shape) if not target.numel() else target,
                    source,
                )
    back = narrower(narrow)
    return map_leaves(
        lambda leaf: written[id(leaf)] if id(leaf) in written else recast(leaf, back, cast), result
    )


def narrower(dtype: torch.dtype) -> dict[torch.dtype, torch.dtype]:
    """For a call on `dtype` that was computed wider: the dtype that each of its results should have."""
    if dtype in (torch.float16, torch.complex32):
        return {torch.float32: torch.float16, torch.complex64: torch.complex32}
    return {WIDER.get(dtype, torch.float64): dtype}


def recast(
    value: Any,
    dtypes: dict[torch.dtype, torch.dtype],
    cast: Callable[[Tensor, torch.dtype], Tensor] = Tensor.to,
) -> Any:
    """`value`, with each tensor and dtype in it changed as `dtypes` says."""

    def change(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return cast(leaf, dtypes[leaf.dtype]) if leaf.dtype in dtypes else leaf
        return dtypes.get(leaf, leaf) if isinstance(leaf, torch.dtype) else leaf

    return map_leaves(change, value)


def run_operator(beside: OperatorCall, proceed: Proceed, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Pass another operator on to the later hooks, on the device of the call `beside`."""
    return proceed(replace(beside, operator=operator, args=args, kwargs=kwargs, inputs=tensors_in(args)))
