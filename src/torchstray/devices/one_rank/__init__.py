"""One process plays rank 0 of a job of any size, and every other rank is taken to hold what it holds.

Shapes, shards and memory are then those of a real rank, and no rank ever waits for another.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from torchstray.compat.late_patching import patched_on_import
from torchstray.compat.patching import patched
from torchstray.devices import machine as machines
from torchstray.devices.one_rank import checkpoints, collectives, groups, launchers


@contextmanager
def one_rank() -> Iterator[None]:
    """Do without the other ranks in the running simulation, which should end with this block."""
    machine = machines.running
    if machine is None:
        raise RuntimeError("A rank needs a running simulation.")
    if not dist.is_available():
        yield
        return
    machine.hooks.add(collectives.CollectiveHook())
    with (
        patched([*groups.patches(), *collectives.patches(), *launchers.patches()]),
        patched_on_import(checkpoints.LATE_PATCHES | launchers.LATE_PATCHES),
        machine.hooks.watching_thread(),
    ):
        yield
