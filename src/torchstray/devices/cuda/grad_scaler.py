"""`GradScaler` takes no 16-bit gradients: Python refuses float16, and CUDA has no kernel for bfloat16."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from torchstray.compat import internals
from torchstray.compat.patching import Patch
from torchstray.compat.storage import disable_torch_function
from torchstray.devices.backend import Function
from torchstray.devices.events import Cause, RefusedCall
from torchstray.devices.machine import Machine
from torchstray.devices.replacing import around_internal

_NO_KERNEL = "\"_amp_foreach_non_finite_check_and_unscale_cuda\" not implemented for 'BFloat16'"


def patches() -> Iterator[Patch]:
    yield around_internal(internals.UNSCALE_GRADIENTS, _unscale, backend="cuda")


def _unscale(
    machine: Machine,
    original: Function,
    /,
    scaler: Any,
    optimizer: Optimizer,
    inv_scale: torch.Tensor,
    found_inf: torch.Tensor,
    allow_fp16: bool,
) -> Any:
    errors: dict[torch.dtype, Exception] = {torch.bfloat16: NotImplementedError(_NO_KERNEL)}
    if not allow_fp16:
        errors[torch.float16] = ValueError("Attempting to unscale FP16 gradients.")
    with disable_torch_function():
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
        found = [each for each in parameters if each.grad is not None and each.grad.dtype in errors]
        if found and machine.is_accelerator(device := machine.locate(found[0])):
            error = errors[found[0].grad.dtype]
            machine.refuse_call(RefusedCall(error, Cause.SCALED_16_BITS, "GradScaler", found, device))
            allow_fp16 = True
    return original(scaler, optimizer, inv_scale, found_inf, allow_fp16)
