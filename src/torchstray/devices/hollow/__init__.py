"""Hollow tensors: true shapes, dtypes, strides and devices, with no memory and no arithmetic.

A hollow tensor is an ordinary CPU tensor on pages that nobody touches, so tags, views, autograd and blame
work unchanged. `meta` and fake tensors would not do: they have no `item()`, and `meta` means a fault here.
`hook.py` decides which operators to skip.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from torchstray.compat.late_patching import patched_on_import
from torchstray.compat.operators import load_meta_kernels
from torchstray.compat.patching import patched
from torchstray.devices import machine as machines
from torchstray.devices.hollow import checkpoints, pages, reading
from torchstray.devices.hollow.hook import HollowHook
from torchstray.devices.hollow.reading import StandInReads


@contextmanager
def hollow_tensors() -> Iterator[StandInReads]:
    """Make large tensors hollow in the running simulation, which should end with this block.

    It gives the record of the lines at which the program read stand-in values into Python.

        with torchstray.simulate(), hollow_tensors():
            torch.ones(100_000, 100_000, device="cuda").sum()  # 37 GiB, in no time
    """
    machine = machines.running
    if machine is None:
        raise RuntimeError("Hollow tensors need a running simulation.")
    load_meta_kernels()
    reads = machine.part(StandInReads)
    reading.intercept_reads(machine)
    machine.hooks.add(HollowHook(reads))
    with (
        patched([*pages.patches(), *checkpoints.patches()]),
        patched_on_import(checkpoints.LATE_PATCHES),
        machine.hooks.watching_thread(),
    ):
        yield reads
