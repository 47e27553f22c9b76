"""Random numbers on a GPU.

A GPU draws from the CPU's generator, so a program that calls `torch.manual_seed` gets the numbers of a CPU
run. It gets a generator of its own only when the program sets it to a state that the CPU's is not in, and
gives that up when the two agree again.
"""

from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Generator, Tensor

from torchstray.compat.frames import frame_beyond_ours
from torchstray.compat.patching import Patch
from torchstray.compat.storage import disable_torch_function
from torchstray.devices import generator_states as states
from torchstray.devices.backend import Function
from torchstray.devices.events import Operand
from torchstray.devices.machine import DeviceLike, Machine
from torchstray.devices.replacing import around, simulated_class
from torchstray.state import tags
from torchstray.state.tags import CPU

NO_GENERATOR = "A GPU's real generator needs the driver."
_MPS_STATE_BYTES = 44
"""Of a real state, as found in a checkpoint. Its first bytes serve as a seed."""
_STORED_GPU = 48
"""Pickles spell a generator's `cuda` as `cpu:48`, `cuda:0` as `cpu:49`, and so on. torch ignores it."""
_LAST_INDEX = 127


class OwnGenerators(dict[torch.device, Generator]):
    """The generators of the devices that have one. It is a part of the machine."""


def draw_from_own_generator(machine: Machine, device: torch.device, call: Callable[[], Any]) -> Any:
    """For `machine.wrap_calls`."""
    own = machine.part(OwnGenerators).get(device)
    if own is None:
        return call()
    shared = torch.default_generator
    with machine.lock:
        saved = shared.get_state()
        shared.set_state(own.get_state())
        try:
            return call()
        finally:
            own.set_state(shared.get_state())
            shared.set_state(saved)


class GpuGenerator(Generator):
    """A CPU generator that says that it is a GPU's."""

    def __new__(cls, device: torch.device) -> Self:
        generator: Self = super().__new__(cls)
        vars(generator)["_device"] = device
        return generator

    def __init__(self, device: torch.device) -> None: ...

    device = property(lambda self: vars(self)["_device"])

    def get_state(self) -> Tensor:
        whole = self._whole_state()
        return states.shortened(whole) if self.device.type == "cuda" else whole

    def set_state(self, new_state: Tensor) -> Generator:
        return super().set_state(_as_whole_state(new_state))

    def get_offset(self) -> int:
        return states.offset_of(states.shortened(self._whole_state()))

    def set_offset(self, offset: int) -> Generator:
        return self.set_state(states.state_at(self.initial_seed(), offset))

    def clone_state(self) -> Generator:
        return GpuGenerator(self.device).set_state(self._whole_state())

    def _whole_state(self) -> Tensor:
        return super().get_state()

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle names only torch. It opens as this GPU's generator in a simulation, else as the CPU's."""
        _, _, state = super().__reduce__()
        number = _STORED_GPU + (0 if self.device.index is None else 1 + self.device.index)
        return torch.Generator, (torch.device("cpu", min(number, _LAST_INDEX)),), state


class DefaultGenerator(GpuGenerator):
    """What a device draws from unless a call is given a generator."""

    machine: Machine

    def initial_seed(self) -> int:
        return self._in_use().initial_seed()

    def set_state(self, new_state: Tensor) -> Generator:
        _check_state(self.machine, new_state)
        return self._switch_to(Generator().set_state(_as_whole_state(new_state)))

    def manual_seed(self, seed: int) -> Generator:
        return self._switch_to(Generator().manual_seed(seed))

    def seed(self) -> int:
        return self.manual_seed(Generator().seed()).initial_seed()

    def __reduce__(self) -> tuple[Any, ...]:
        return self.clone_state().__reduce__()

    def _whole_state(self) -> Tensor:
        return self._in_use().get_state()

    def _in_use(self) -> Generator:
        return self.machine.part(OwnGenerators).get(self.device, torch.default_generator)

    def _switch_to(self, generator: Generator) -> Generator:
        self.machine.part(OwnGenerators)[self.device] = generator
        _rejoin(self.machine)
        if self.machine.part(OwnGenerators):
            self.machine.wrap_calls(draw_from_own_generator)
        return self


def default_generator(machine: Machine, device: torch.device) -> DefaultGenerator:
    generator = DefaultGenerator(device)
    generator.machine = machine
    return generator


def generator_patches(backend: str) -> Iterator[Patch]:
    simulated = simulated_class(Generator, _new_generator, instances=Generator, backend=backend)
    simulated.__module__ = "torch"  # Where pickle finds it.
    yield Patch(torch, "Generator", simulated, NO_GENERATOR)
    for owner in (torch, torch.random):
        yield around(
            owner, "set_rng_state", _set_cpu_state, "The CPU may catch up with a GPU.", backend=backend
        )


def rejoins_the_cpu(machine: Machine) -> bool:
    """Whether `torch.manual_seed` is what seeds the devices. It gives the CPU the same seed."""
    caller = frame_beyond_ours()
    if is_for_all := caller is not None and caller.f_globals is vars(torch.random):
        machine.part(OwnGenerators).clear()
    return is_for_all


def _as_whole_state(state: Tensor) -> Tensor:
    """Whatever is no state of a GPU's is left for the CPU's generator to accept or refuse."""
    size = state.numel() if isinstance(state, Tensor) and state.dtype is torch.uint8 else None
    if size == states.SHORT_BYTES:
        return states.whole_state_of(state)
    if size == _MPS_STATE_BYTES:
        return states.state_at(int.from_bytes(bytes(state.tolist()[:8]), "little"), 0)
    return state


def _new_generator(machine: Machine, original: type, /, device: DeviceLike = "cpu") -> Any:
    kind = machine.backend.name
    if isinstance(device, torch.device) and device.type == "cpu" and (device.index or 0) >= _STORED_GPU:
        index = device.index - _STORED_GPU - 1
        return GpuGenerator(torch.device(kind, index) if index >= 0 else torch.device(kind))
    place = machine.resolve(machine.current if isinstance(device, int) and device < 0 else device)
    if not machine.is_accelerator(place):
        return original(place)
    return GpuGenerator(place if isinstance(device, int) else torch.device(device))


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
