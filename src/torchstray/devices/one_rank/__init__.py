"""One process plays one rank of a job of any size, and every other rank is taken to hold what it holds.

Shapes, shards and memory are then those of a real rank, and no rank ever waits for another.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from torchstray.compat.late_patching import patched_on_import
from torchstray.compat.patching import patched
from torchstray.devices import machine as machines
from torchstray.devices.one_rank import checkpoints, collectives, groups, launchers, objects
from torchstray.devices.one_rank.role import Role

__all__ = ["Role", "one_rank"]


@contextmanager
def one_rank(role: Role) -> Iterator[None]:
    """Do without the other ranks in the running simulation, which should end with this block."""
    machine = machines.running
    if machine is None:
        raise RuntimeError("A rank needs a running simulation.")
    if not dist.is_available():
        yield
        return
    machine.hooks.add(collectives.CollectiveHook())
    with (
        patched(
            [
                *groups.patches(role),
                *objects.patches(role),
                *collectives.patches(),
                *launchers.patches(role.rank),
            ]
        ),
        patched_on_import(checkpoints.LATE_PATCHES | launchers.late_patches(role.rank)),
        machine.hooks.watching_thread(),
    ):
        yield
