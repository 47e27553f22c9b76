"""Where the program takes stand-in values out of torch, so that they can steer it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from torchstray.compat.backing import dense_storage
from torchstray.compat.frames import Site, caller_site
from torchstray.compat.kernels import unseen_by_dispatch_modes
from torchstray.compat.storage import below_autograd, disable_torch_function
from torchstray.devices.hollow.special_cases import MOST_MADE_UP
from torchstray.devices.hollow.stand_ins import readable
from torchstray.devices.interception import intercept
from torchstray.devices.machine import Machine
from torchstray.report.finding import Location
from torchstray.state.tags import location_at
from torchstray.state.values import Hollow, values_in

# They read memory without any operator.
_DIRECT_READS = (Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__)


class StandInReads:
    """The lines that read a stand-in value into Python, with `item`, `tolist`, `numpy` or a test."""

    def __init__(self) -> None:
        self._sites: dict[Site, None] = {}

    def note(self) -> None:
        if site := caller_site():
            self._sites.pop(site, None)
            self._sites[site] = None

    def locations(self) -> list[Location]:
        """The latest read is last."""
        return [location_at(site) for site in list(self._sites)]


def intercept_reads(machine: Machine) -> None:
    reads = machine.part(StandInReads)

    def read(args: tuple[Any, ...], call: Callable[[], Any]) -> Any:
        with disable_torch_function():
            storage = dense_storage(args[0])
            if storage is not None and (values := values_in(storage)):
                reads.note()
                if isinstance(values, Hollow):
                    _fill(args[0])
        return call()

    intercept(machine, _DIRECT_READS, read)


def _fill(tensor: Tensor) -> None:
    """Write the stand-ins of a hollow tensor to its pages. A very large one reads as zeros."""
    if tensor.numel() <= MOST_MADE_UP:
        with unseen_by_dispatch_modes(), below_autograd():
            once = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
            once.copy_(readable(once))
