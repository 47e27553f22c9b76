"""Warnings that torch's C++ gives on a real device."""

import warnings

import torch

from torchstray.devices.machine import Machine


class _Given(set[str]):
    """The warnings that were given. It is a part of the machine."""


def warn_once(machine: Machine, message: str) -> None:
    """As torch does: only the first time, unless `torch.set_warn_always` is on."""
    given = machine.part(_Given)
    if message not in given or torch.is_warn_always_enabled():
        given.add(message)
        warnings.warn(message, UserWarning, stacklevel=2)
