"""Fake tensors, and `opcheck`, which compares an operator with its fake kernel.

C++ asks a fake tensor for its device and then needs that device's driver, so it must be told of the CPU.
"""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

from torchstray.compat import internals
from torchstray.compat.function_modes import switched_off
from torchstray.compat.late_patching import PatchesFor
from torchstray.compat.patching import Patch
from torchstray.devices.backend import Function
from torchstray.devices.errors import NotSimulatedError
from torchstray.devices.machine import Machine
from torchstray.devices.missing_kernels import lacks_cpu_kernel
from torchstray.devices.placement import tensors_in
from torchstray.devices.replacing import around_internal, simulated_function
from torchstray.state import tags

_CHECKED_ON_CPU = "torch.library.opcheck checked an operator as if its arguments were on the CPU."
_REASON = "It compares real tensors with fake ones, and looks up kernels by their device."


def patches() -> Iterator[Patch]:
    yield around_internal(internals.FAKE_FROM_REAL, _fake_from_real)


def _fake_from_real(machine: Machine, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    with switched_off():
        return original(*args, **kwargs)


def _operator_checks(module: ModuleType) -> Iterator[Patch]:
    for name, check in module.ALL_TEST_UTILS.items():
        yield Patch(module.ALL_TEST_UTILS, name, simulated_function(check, _check_on_cpu), _REASON)


def _check_on_cpu(
    machine: Machine, original: Function, /, op: object, args: tuple[Any, ...], *rest: Any, **options: Any
) -> Any:
    is_on_device = any(machine.is_accelerator(tags.device_of(tensor)) for tensor in tensors_in(args))
    if is_on_device:
        machine.add_caveat(_CHECKED_ON_CPU)
    try:
        with switched_off():
            return original(op, args, *rest, **options)
    except RuntimeError as error:
        if is_on_device and lacks_cpu_kernel(error):
            raise NotSimulatedError.for_lack_of(f"opcheck of {op}, for want of a CPU kernel") from error
        raise


LATE_PATCHES: dict[str, PatchesFor] = {internals.OPERATOR_CHECKS: _operator_checks}
