"""Random numbers on a GPU.

A GPU draws from the CPU's generator, so a program that calls `torch.manual_seed` gets the numbers of a CPU
run. It gets a generator of its own only when the program sets it to a state that the CPU's is not in, and
gives that up when the two agree again.
"""

from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Generator, Tensor

from torchstray.compat.driver import BINDINGS
from torchstray.compat.frames import frame_beyond_ours
from torchstray.compat.patching import Patch
from torchstray.compat.storage import disable_torch_function
from torchstray.devices.backend import Function
from torchstray.devices.cuda.runtime import gpu
from torchstray.devices.events import Operand
from torchstray.devices.machine import DeviceLike, Machine
from torchstray.devices.own_generators import OwnGenerators, draw_from_own_generator
from torchstray.devices.replacing import around, replace_functions, simulated_class
from torchstray.state import tags
from torchstray.state.tags import CPU

_REASON = "A GPU's real generator needs the driver."
_REAL_STATE_BYTES = 16
"""A real GPU's state, as found in a checkpoint, is a seed and an offset."""
_STORED_GPU = 48
"""Pickles spell a generator's `cuda` as `cpu:48`, `cuda:0` as `cpu:49`, and so on. torch ignores it."""
_LAST_INDEX = 127


class GpuGenerator(Generator):
    """A CPU generator that says that it is a GPU's. Pickles from version 0.1.0 name this class."""

    def __new__(cls, device: torch.device) -> Self:
        generator: Self = super().__new__(cls)
        vars(generator)["_device"] = device
        return generator

    def __init__(self, device: torch.device) -> None: ...

    device = property(lambda self: vars(self)["_device"])

    def set_state(self, new_state: Tensor) -> Generator:
        if new_state.numel() != _REAL_STATE_BYTES:
            return super().set_state(new_state)
        return self.manual_seed(int.from_bytes(bytes(new_state.tolist()[:8]), "little"))

    def clone_state(self) -> Generator:
        return GpuGenerator(self.device).set_state(self.get_state())

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle names only torch. It opens as this GPU's generator in a simulation, else as the CPU's."""
        _, _, state = super().__reduce__()
        number = _STORED_GPU + (0 if self.device.index is None else 1 + self.device.index)
        return torch.Generator, (torch.device("cpu", min(number, _LAST_INDEX)),), state


class _DefaultGenerator(GpuGenerator):
    """One of `torch.cuda.default_generators`, through which the functions of `torch.cuda.random` work."""

    machine: Machine

    def get_state(self) -> Tensor:
        return self._in_use().get_state()

    def initial_seed(self) -> int:
        return self._in_use().initial_seed()

    def set_state(self, new_state: Tensor) -> Generator:
        _check_state(self.machine, new_state)
        return self._switch_to(GpuGenerator(self.device).set_state(new_state))

    def manual_seed(self, seed: int) -> Generator:
        return self._switch_to(Generator().manual_seed(seed))

    def seed(self) -> int:
        return self.manual_seed(Generator().seed()).initial_seed()

    def _in_use(self) -> Generator:
        return self.machine.part(OwnGenerators).get(self.device, torch.default_generator)

    def _switch_to(self, generator: Generator) -> Generator:
        self.machine.part(OwnGenerators)[self.device] = generator
        _rejoin(self.machine)
        if self.machine.part(OwnGenerators):
            self.machine.wrap_calls(draw_from_own_generator)
        return self


def patches(machine: Machine) -> Iterator[Patch]:
    defaults = tuple(map(_DefaultGenerator, machine.devices))
    for generator in defaults:
        generator.machine = machine
    yield Patch(torch.cuda, "default_generators", defaults, _REASON)
    simulated = simulated_class(Generator, _new_generator, instances=Generator, backend="cuda")
    simulated.__module__ = "torch"  # Where pickle finds it.
    yield Patch(torch, "Generator", simulated, _REASON)
    functions: dict[str, Function] = {
        "_lazy_init": Machine.initialize,
        "_lazy_call": lambda machine, callback, **kwargs: callback(),
        # Seeding does not initialize CUDA, so it works before a fork and after one.
        "current_device": lambda machine: machine.thread.index,
        "_accelerator_getDefaultGenerator": lambda machine, index: torch.cuda.default_generators[index],
    }
    yield from replace_functions((torch.cuda.random, BINDINGS), functions, _REASON, backend="cuda")
    yield around(torch.cuda, "manual_seed_all", _manual_seed_all, _REASON, backend="cuda")
    for owner in (torch, torch.random):
        yield around(
            owner, "set_rng_state", _set_cpu_state, "The CPU may catch up with a GPU.", backend="cuda"
        )


def _new_generator(machine: Machine, original: type, /, device: DeviceLike = "cpu") -> Any:
    if isinstance(device, torch.device) and device.type == "cpu" and (device.index or 0) >= _STORED_GPU:
        index = device.index - _STORED_GPU - 1
        return GpuGenerator(torch.device("cuda", index) if index >= 0 else torch.device("cuda"))
    if not isinstance(device, int) and torch.device(device).type != "cuda":
        return original(machine.resolve(device))
    place = gpu(machine, device)
    return GpuGenerator(place if isinstance(device, int) else torch.device(device))


def _manual_seed_all(machine: Machine, original: Function, /, seed: int) -> None:
    caller = frame_beyond_ours()
    if caller is not None and caller.f_globals is vars(torch.random):
        # `torch.manual_seed` or `torch.seed`, which gives the CPU the same seed.
        machine.part(OwnGenerators).clear()
    else:
        original(seed)


def _set_cpu_state(machine: Machine, original: Function, /, new_state: Tensor) -> None:
    _check_state(machine, new_state)
    original(new_state)
    _rejoin(machine)


def _check_state(machine: Machine, state: object) -> None:
    """`torch.load(map_location="cuda")` puts a saved state on the GPU, where it is refused."""
    if isinstance(state, Tensor) and machine.is_accelerator(device := tags.device_of(state)):
        error = TypeError("RNG state must be a torch.ByteTensor")
        machine.refuse_operand(error, "set_rng_state", Operand(state, device), CPU)


def _rejoin(machine: Machine) -> None:
    own = machine.part(OwnGenerators)
    with disable_torch_function():
        for device, generator in list(own.items()):
            if torch.equal(generator.get_state(), torch.default_generator.get_state()):
                del own[device]
