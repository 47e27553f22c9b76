"""MPS does adaptive pooling with a window of one size, so it takes only some sizes. From torch's source."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from torchstray.devices.events import Cause, RefusedCall
from torchstray.devices.machine import Machine
from torchstray.devices.operator_hook import OperatorCall, OperatorHook, Proceed, Stage

_AVERAGE, _MAXIMUM = torch.ops.aten._adaptive_avg_pool2d.default, torch.ops.aten.adaptive_max_pool2d.default
_BOTH_WAYS = (
    "Adaptive pool MPS: Input height and width must both be greater than, or equal to, or lesser than "
    "output height and width"
)
_UNEVEN = (
    "Adaptive pool MPS: {} sizes must be divisible by {} sizes. "
    "Non-divisible input sizes are not implemented on MPS device yet."
)


class PoolingHook(OperatorHook):
    stage = Stage.CHECK
    functions = frozenset(
        {F.interpolate, F.adaptive_avg_pool1d, F.adaptive_avg_pool2d}
        | {F.adaptive_max_pool2d, F.adaptive_max_pool2d_with_indices}
    )

    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def wants_backward(self, roots: Sequence[Tensor]) -> bool:
        return False

    def run(self, call: OperatorCall, proceed: Proceed) -> object:
        if call.operator in (_AVERAGE, _MAXIMUM):
            given, wanted = tuple(call.args[0].shape[-2:]), tuple(call.args[1])
            if text := _objection(given, wanted, call.operator is _AVERAGE):
                name = "adaptive_avg_pool2d" if call.operator is _AVERAGE else "adaptive_max_pool2d"
                reason = f"It pools {given} to {wanted}, and the fallback variable does not help."
                self._machine.refuse_call(
                    RefusedCall(
                        NotImplementedError(text), Cause.ARGUMENT, name, call.inputs, call.device, reason
                    )
                )
        return proceed(call)


def _objection(given: tuple[int, ...], wanted: tuple[int, ...], is_average: bool) -> str | None:
    if len(wanted) != len(given) or 0 in (*given, *wanted):
        return None
    pairs = list(zip(given, wanted, strict=True))
    if any(size < target for size, target in pairs) and any(size > target for size, target in pairs):
        return _BOTH_WAYS
    if is_average and any(max(pair) % min(pair) for pair in pairs):
        return _UNEVEN.format(*("input", "output") if given[0] >= wanted[0] else ("output", "input"))
    return None
