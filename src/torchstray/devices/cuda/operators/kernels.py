"""Forms of operators that only CUDA has, put together from those that the CPU has."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchstray.compat.operators import arguments_by_name, is_operator
from torchstray.devices.events import Cause, RefusedCall
from torchstray.devices.machine import Machine
from torchstray.devices.operator_hook import OperatorCall, OperatorHook, Proceed, Stage
from torchstray.devices.placement import tensors_in
from torchstray.devices.refusals.facts import family_of
from torchstray.devices.refusals.widening import SIXTEEN_BIT, run_operator

_aten = torch.ops.aten
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")
_NAN_SUMS = ("nansum", "nanmean")
_CALLERS = frozenset(
    getattr(owner, name) for owner in (torch, Tensor, _aten) for name in (*_PRODUCTS, *_NAN_SUMS)
)
_WRONG_OUT_DTYPE = "out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs"
_NEEDS_AMPERE = (
    "{} input type at::BFloat16 and output type float is only supported for CUDA devices "
    "with compute capability 8.0 or higher"
)


class CudaOnlyKernels(OperatorHook):
    """Matrix products with `out_dtype`, and `nansum` of complex numbers."""

    stage = Stage.REPLACE
    functions = _CALLERS

    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def wants(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        if not args:
            return False
        if func.__name__ in _NAN_SUMS:
            return bool(args[0].is_complex())
        return "out_dtype" in kwargs or isinstance(args[-1], torch.dtype)

    def wants_backward(self, roots: Sequence[Tensor]) -> bool:
        return False

    def run(self, call: OperatorCall, proceed: Proceed) -> Any:
        family = family_of(call.operator) if is_operator(call.operator) else None
        if call.operator is _aten.nansum.default and call.args[0].is_complex():
            return _nansum(call, proceed)
        if family in _PRODUCTS and "out_dtype" in arguments_by_name(call.operator, call.args, call.kwargs):
            return self._product(family, call, proceed)
        return proceed(call)

    def _product(self, family: str, call: OperatorCall, proceed: Proceed) -> Any:
        *operands, wanted = call.args
        given = operands[-1].dtype
        error = None
        if wanted is not given and not (given in SIXTEEN_BIT and wanted is torch.float32):
            error = _WRONG_OUT_DTYPE
        elif wanted is not given and given is torch.bfloat16 and self._machine.card.major < 8:
            error = _NEEDS_AMPERE.format("bgemm" if family.startswith("b") else "gemm")
        if error:
            self._machine.refuse_call(
                RefusedCall(RuntimeError(error), Cause.ARGUMENT, family, operands, call.device)
            )
        cast = [run_operator(call, proceed, _aten._to_copy.default, each, dtype=wanted) for each in operands]
        plain = getattr(getattr(_aten, family), "out" if "out" in call.kwargs else "default")
        return proceed(
            replace(call, operator=plain, args=cast, inputs=tensors_in((*cast, *call.kwargs.values())))
        )


def _nansum(call: OperatorCall, proceed: Proceed) -> Any:
    arguments = arguments_by_name(call.operator, call.args, call.kwargs)
    values = arguments["self"]
    is_nan = run_operator(call, proceed, _aten.isnan.default, values)
    numbers = run_operator(call, proceed, _aten.masked_fill.Scalar, values, is_nan, 0)
    where = arguments["dim"], arguments["keepdim"]
    return run_operator(call, proceed, _aten.sum.dim_IntList, numbers, *where, dtype=arguments["dtype"])
