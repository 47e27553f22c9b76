"""`torch.mps`, `torch.backends.mps`, and `torch.accelerator` on a Mac."""

import time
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


class _Event:
    """`torch.mps.Event`. All work is done at once, so it tells the time on the CPU."""

    def __init__(self, enable_timing: bool = False) -> None:
        self._recorded_at = 0.0

    def record(self) -> None:
        self._recorded_at = time.perf_counter()

    def wait(self) -> None: ...

    def synchronize(self) -> None: ...

    def query(self) -> bool:
        return True

    def elapsed_time(self, end_event: "_Event") -> float:
        return 1000 * (end_event._recorded_at - self._recorded_at)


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
    yield Patch(torch.mps, "Event", _Event, _NO_METAL)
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
    "_accelerator_getStream": lambda machine, index: torch.Stream(device="cpu"),
}
