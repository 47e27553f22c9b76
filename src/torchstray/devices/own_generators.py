"""A device draws its random numbers from the CPU's generator, until the program seeds it apart."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Generator

from torchstray.devices.machine import Machine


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
