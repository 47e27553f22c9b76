"""Patches for what a function mode never sees: autograd's engine, storages, other threads and so on."""

from collections.abc import Iterator

from torchstray.compat.function_modes import transparency_patches
from torchstray.compat.patching import Patch
from torchstray.devices.patches import (
    compilers,
    constructors,
    fake_tensors,
    gradients,
    hardware,
    interpreter,
    optimizers,
    sharing,
    storages,
)

LATE_PATCHES = compilers.LATE_PATCHES | fake_tensors.LATE_PATCHES


def common_patches() -> Iterator[Patch]:
    """The patches that every kind of device needs."""
    yield from transparency_patches()
    for bridge in (
        hardware,
        gradients,
        optimizers,
        storages,
        sharing,
        constructors,
        compilers,
        fake_tensors,
        interpreter,
    ):
        yield from bridge.patches()
