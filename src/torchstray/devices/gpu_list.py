"""How many of the simulated GPUs `CUDA_VISIBLE_DEVICES` lets the program see."""

import os
from contextlib import AbstractContextManager

from torchstray.compat.driver import listed_gpus
from torchstray.compat.patching import Patch, patched
from torchstray.devices.machine import Machine

_LIST = "CUDA_VISIBLE_DEVICES"
_DISREGARDED = "TORCHSTRAY_DISREGARDED_GPU_LIST"
"""A value of the list that does not count. It is in the environment so that child processes agree."""


def visible_count(machine: Machine) -> int:
    """A GPU that the list names is taken to exist, whatever its number. The list never adds a GPU."""
    count, value = len(machine.devices), os.environ.get(_LIST)
    if value is None or value == os.environ.get(_DISREGARDED):
        return count
    listed = len(listed_gpus())
    if listed == 0:
        machine.add_caveat(f"{_LIST}={value!r} hid every GPU. Unset it to use the simulated one.")
    return min(listed, count)


def gpu_list_disregarded() -> AbstractContextManager[None]:
    """Outside a job, the list as it is now was meant for real GPUs. A later change of it counts."""
    reason = "Test suites and notebooks hide real GPUs, and still want the simulated one."
    value = os.environ.get(_LIST)
    return patched([] if value is None else [Patch(os.environ, _DISREGARDED, value, reason)])
