"""`torch.cuda.random`, on the generators of `devices.generators`."""

from collections.abc import Iterator

import torch

from torchstray.compat.driver import BINDINGS
from torchstray.compat.patching import Patch
from torchstray.devices.backend import Function
from torchstray.devices.generators import NO_GENERATOR, default_generator, generator_patches, rejoins_the_cpu
from torchstray.devices.generators import (
    GpuGenerator as GpuGenerator,  # Pickles from version 0.1.0 look here.
)
from torchstray.devices.machine import Machine
from torchstray.devices.replacing import around, replace_functions


def patches(machine: Machine) -> Iterator[Patch]:
    defaults = tuple(default_generator(machine, device) for device in machine.devices)
    yield Patch(torch.cuda, "default_generators", defaults, NO_GENERATOR)
    yield from generator_patches("cuda")
    functions: dict[str, Function] = {
        "_lazy_init": Machine.initialize,
        "_lazy_call": lambda machine, callback, **kwargs: callback(),
        # Seeding does not initialize CUDA, so it works before a fork and after one.
        "current_device": lambda machine: machine.thread.index,
        "_accelerator_getDefaultGenerator": lambda machine, index: torch.cuda.default_generators[index],
    }
    yield from replace_functions((torch.cuda.random, BINDINGS), functions, NO_GENERATOR, backend="cuda")
    yield around(torch.cuda, "manual_seed_all", _manual_seed_all, NO_GENERATOR, backend="cuda")


def _manual_seed_all(machine: Machine, original: Function, /, seed: int) -> None:
    if not rejoins_the_cpu(machine):
        original(seed)
