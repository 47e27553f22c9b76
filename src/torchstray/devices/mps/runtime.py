"""`torch.mps`, `torch.backends.mps`, and `torch.accelerator` on a Mac."""

from collections.abc import Iterator

import torch

from torchstray.compat.driver import BINDINGS
from torchstray.compat.patching import Patch
from torchstray.devices.backend import Function
from torchstray.devices.generators import default_generator, generator_patches, rejoins_the_cpu
from torchstray.devices.machine import Machine
from torchstray.devices.replacing import not_simulated, replace_functions, returns

_NO_METAL = "There is no Metal to ask."
_MACOS = (15, 0)
_RECOMMENDED_BYTES = 12 * 2**30


def patches(machine: Machine) -> Iterator[Patch]:
    generator = default_generator(machine, machine.current)

    def manual_seed(machine: Machine, seed: int) -> None:
        if not rejoins_the_cpu(machine):
            generator.manual_seed(int(seed))

    random: dict[str, Function] = {
        "manual_seed": manual_seed,
        **dict.fromkeys(
            ("_get_default_mps_generator", "_accelerator_getDefaultGenerator"), returns(generator)
        ),
    }
    for targets, functions in (
        ((torch.mps, BINDINGS), random),
        ((torch.mps,), _DEVICE),
        ((torch.mps.profiler,), _PROFILER),
        ((torch.backends.mps,), _BACKEND),
        ((BINDINGS,), _BINDINGS),
    ):
        yield from replace_functions(targets, functions, _NO_METAL, backend="mps")
    yield from generator_patches("mps")


def _memory_in_use(machine: Machine) -> int:
    machine.add_caveat("Memory is not tracked on MPS, so the program was told that none is in use.")
    return 0


def _select(machine: Machine, index: int) -> int:
    """Gives the index that was current."""
    if index >= 0:
        machine.resolve(index)
    return 0


_DEVICE: dict[str, Function] = {
    "is_available": returns(True),
    "device_count": returns(1),
    "synchronize": returns(None),
    "empty_cache": returns(None),
    "current_allocated_memory": _memory_in_use,
    "driver_allocated_memory": _memory_in_use,
    "recommended_max_memory": returns(_RECOMMENDED_BYTES),
    **dict.fromkeys(("compile_shader", "load_metallib"), not_simulated("a Metal shader")),
}
_PROFILER: dict[str, Function] = {
    **dict.fromkeys(("start", "stop"), returns(None)),
    **dict.fromkeys(("is_metal_capture_enabled", "is_capturing_metal"), returns(False)),
}
_BACKEND: dict[str, Function] = {
    **dict.fromkeys(("is_available", "is_built", "is_macos13_or_newer"), returns(True)),
    "is_macos_or_newer": lambda machine, major, minor: (major, minor) <= _MACOS,
    "get_name": returns("Apple M2"),
    "get_core_count": returns(10),
}
_BINDINGS: dict[str, Function] = {
    "_mps_setMemoryFraction": returns(None),
    **dict.fromkeys(("_get_accelerator", "_accelerator_getAccelerator"), returns(torch.device("mps"))),
    "_accelerator_getDeviceIndex": returns(0),
    "_accelerator_setDeviceIndex": _select,
    "_accelerator_exchangeDevice": _select,
    "_accelerator_maybeExchangeDevice": _select,
    "_accelerator_synchronizeDevice": returns(None),
}
