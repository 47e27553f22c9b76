"""Hides the machine's real accelerators, so that a program cannot slip past the simulated one.

The simulated kind then puts its own answers over these.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from torchstray.compat import internals
from torchstray.compat.driver import BINDINGS, driver_bindings
from torchstray.compat.frames import frame_beyond_ours
from torchstray.compat.patching import Patch
from torchstray.device_names import BACKENDS
from torchstray.devices import machine as machines
from torchstray.devices.backend import Function
from torchstray.devices.machine import Machine
from torchstray.devices.replacing import around, around_internal, not_simulated, replace_functions, returns
from torchstray.library_folders import is_in_library_folder

_REASON = "A simulation never touches real hardware."
_MODULES = {
    "cuda": (torch.cuda,),
    "mps": (torch.mps, torch.backends.mps),
    "xpu": (torch.xpu,),
    "mtia": (torch.mtia,),
}
_NO_ACCELERATOR: dict[str, Function] = {
    "_cuda_getDeviceCount": returns(0),
    "_get_accelerator": returns(torch.device("cpu")),
    "_accelerator_getAccelerator": returns(None),
    "_accelerator_isAllocatorInitialized": returns(False),
}


class _Missed(list[str]):
    """The absent devices that the program's own code asked for."""


def patches() -> Iterator[Patch]:
    refusals: dict[str, Function] = {
        name: not_simulated(f"torch._C.{name}, which needs a driver") for name in driver_bindings()
    }
    yield from replace_functions((BINDINGS,), {**refusals, **_NO_ACCELERATOR}, _REASON)
    for kind, modules in _MODULES.items():
        absent: dict[str, Function] = {
            "is_available": partial(_is_available, kind),
            "device_count": returns(0),
        }
        yield from replace_functions(modules, absent, _REASON)
    yield around_internal(internals.CUDA_LAZY_INIT, partial(_noting_absence, "cuda"))
    for name in ("synchronize", "empty_cache", "current_allocated_memory"):
        yield around(torch.mps, name, partial(_noting_absence, "mps"), "The error says what to simulate.")


def missed_devices() -> list[str]:
    """The devices that could be simulated, and that the program looked for in vain."""
    return list(machines.running.part(_Missed)) if machines.running else []


def _is_available(kind: str, machine: Machine) -> bool:
    caller, missed = frame_beyond_ours(), machine.part(_Missed)
    is_library = caller is None or is_in_library_folder(caller.f_code.co_filename)
    if kind in BACKENDS and kind not in missed and not is_library:
        missed.append(kind)
    return False


def _noting_absence(kind: str, machine: Machine, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(*args, **kwargs)
    except (AssertionError, RuntimeError) as error:
        if kind != machine.backend.name:
            error.add_note(machine.absence_of(kind))
        raise
