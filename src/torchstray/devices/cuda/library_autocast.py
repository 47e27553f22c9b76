"""The rules for CUDA's autocast that other libraries register with their operators, as torchvision does."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchstray.compat.autocast import is_any_autocast_enabled, registered_rule
from torchstray.compat.function_modes import switched_on
from torchstray.devices.mode import MODE
from torchstray.devices.operator_hook import OperatorHook, ProgramCall, Stage
from torchstray.devices.placement import tensors_in
from torchstray.devices.refusals.widening import WIDER, recast


class LibraryAutocast(OperatorHook):
    stage = Stage.CHECK

    def wants(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        return (
            is_any_autocast_enabled()
            and torch.is_autocast_enabled()
            and bool(registered_rule(func, args, kwargs))
        )

    def wants_backward(self, roots: Sequence[Tensor]) -> bool:
        return False

    def run_call(self, call: ProgramCall, proceed: Callable[[], Any]) -> Any:
        rule = registered_rule(call.func, call.args, call.kwargs)
        assert rule is not None
        if rule.is_python:
            # It asks for devices, and its call of the operator is simulated like any other.
            with switched_on(MODE):
                return rule.call(*call.args, **call.kwargs)
        # A rule in C++ cannot be read. torchvision's compute in float32, and return their input's dtype.
        given = next(
            (each.dtype for each in tensors_in(call.args) if each.is_floating_point()), torch.float32
        )
        with switched_on(MODE), torch.autocast(call.device.type, enabled=False):
            result = call.func(*recast(call.args, WIDER), **recast(call.kwargs, WIDER))
            return recast(result, {torch.float32: given})
