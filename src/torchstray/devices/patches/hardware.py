"""Hides the machine's real accelerators, so that a program cannot slip past the simulated one.

The simulated kind then puts its own answers over these.
"""

from collections.abc import Iterator

import torch

from torchstray.compat.driver import BINDINGS, driver_bindings
from torchstray.compat.patching import Patch
from torchstray.devices.replacing import not_simulated, replace_functions, returns

_REASON = "A simulation never touches real hardware."
_ABSENT = {"is_available": returns(False), "device_count": returns(0)}
_NO_ACCELERATOR = {
    "_cuda_getDeviceCount": returns(0),
    "_get_accelerator": returns(torch.device("cpu")),
    "_accelerator_getAccelerator": returns(None),
    "_accelerator_isAllocatorInitialized": returns(False),
}


def patches() -> Iterator[Patch]:
    refusals = {name: not_simulated(f"torch._C.{name}, which needs a driver") for name in driver_bindings()}
    yield from replace_functions((BINDINGS,), refusals | _NO_ACCELERATOR, _REASON)
    yield from replace_functions(
        (torch.cuda, torch.mps, torch.backends.mps, torch.xpu, torch.mtia), _ABSENT, _REASON
    )
