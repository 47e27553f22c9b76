"""The simulated CUDA device."""

from collections.abc import Iterator

import torch

from torchstray.compat.patching import Patch
from torchstray.devices.backend import Backend
from torchstray.devices.cuda import (
    autocast,
    distributed,
    fft_plans,
    grad_scaler,
    limits,
    operators,
    parallel,
    random,
    runtime,
    streams,
    sync_debugging,
    wrappers,
)
from torchstray.devices.cuda.gpu_libraries import steering_to_plain_paths
from torchstray.devices.cuda.memory import api as memory
from torchstray.devices.gpu_list import visible_count
from torchstray.devices.machine import Machine
from torchstray.devices.mixing.storage import checked_set


def _patches(machine: Machine) -> Iterator[Patch]:
    for area in (
        runtime,
        streams,
        sync_debugging,
        fft_plans,
        memory,
        autocast,
        grad_scaler,
        parallel,
        wrappers,
        distributed,
        limits,
    ):
        yield from area.patches()
    yield checked_set()
    yield from random.patches(machine)


BACKEND = Backend(
    name="cuda",
    mixing_rules="torchstray.devices.mixing.cuda",
    patches=_patches,
    surroundings=steering_to_plain_paths,
    handlers=operators.handlers(),
    hooks=operators.hooks,
    late_patches=limits.LATE_PATCHES | distributed.LATE_PATCHES,
    missing_device=lambda device: torch.AcceleratorError("CUDA error: invalid device ordinal"),
    fork_error=(
        "Cannot re-initialize CUDA in forked subprocess. "
        "To use CUDA with multiprocessing, you must use the 'spawn' start method"
    ),
    pinning_error="Only dense CPU tensors can be pinned",
    has_generators=True,
    visible_count=visible_count,
)
