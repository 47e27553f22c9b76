"""A tensor that `multiprocessing` sends to another process keeps its device, and shares its memory."""

from collections.abc import Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import reduce_storage, reduce_tensor

from torchstray.compat.backing import PLAIN_TYPES
from torchstray.compat.function_modes import switched_off
from torchstray.compat.patching import Patch
from torchstray.devices import machine as machines
from torchstray.devices.backend import Function
from torchstray.devices.machine import Machine
from torchstray.devices.replacing import around
from torchstray.state import tags


def patches() -> Iterator[Patch]:
    yield Patch(ForkingPickler, "reducer_override", _reduce, "torch would ask the driver for an IPC handle.")
    yield around(UntypedStorage, "is_shared", _is_shared, "A GPU's memory always is.", backend="cuda")


def _is_shared(machine: Machine, original: Function, storage: UntypedStorage) -> Any:
    return storage.device.type == "cuda" or original(storage)


def _reduce(pickler: ForkingPickler, value: object) -> Any:
    """Sends it as torch sends one on the CPU."""
    if isinstance(value, Tensor) and type(value) in PLAIN_TYPES and _is_simulated(tags.tag_of(value)):
        with switched_off():
            return reduce_tensor(value)
    if isinstance(value, UntypedStorage) and _is_simulated(device := tags.storage_tag(value)):
        with switched_off():
            return _receive, (str(device), *reduce_storage(value))
    return NotImplemented


def _is_simulated(device: torch.device | None) -> bool:
    return device is not None and device is not tags.CPU


def _receive(device: str, rebuild: Function, arguments: tuple[Any, ...]) -> UntypedStorage:
    storage: UntypedStorage = rebuild(*arguments)
    if machines.running is None:
        raise RuntimeError(
            f"This process got a tensor on simulated {device}, but it was started outside the simulation."
        )
    tags.tag_new_storage(storage, machines.running.resolve(device))
    return storage
