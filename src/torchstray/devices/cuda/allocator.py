"""The bytes of the tensors on each GPU. Nothing is counted, or paid for, until somebody first asks."""

import gc
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from torchstray.compat.autograd import nodes_behind
from torchstray.compat.backing import PLAIN_TYPES, backing_storages, storage_dict
from torchstray.compat.storage import disable_torch_function
from torchstray.devices.handlers import factories, moves
from torchstray.devices.interception import intercept, intercept_backward
from torchstray.devices.machine import Machine
from torchstray.devices.placement import tensors_in
from torchstray.state import tags

_BLOCK = "_torchstray_block"
_GRANULE = 512
"""CUDA's allocator rounds each request up to a multiple of this."""

_LATE_START = (
    "Memory was counted from the program's first question about it, so a peak before that was missed. "
    "`torchstray run --profile` counts from the start."
)


@dataclass
class Usage:
    """The bytes on one GPU, under the names of `torch.cuda.memory_stats`."""

    allocated: int = 0
    freed: int = 0
    peak: int = 0
    """Since the program last reset it."""
    highest: int = 0
    """Ever."""

    @property
    def current(self) -> int:
        return self.allocated - self.freed


class _Block:
    """It is an attribute of a storage, and so dies with it."""

    def __init__(self, usage: Usage, size: int) -> None:
        self.usage, self.size = usage, size
        usage.allocated += size
        usage.peak = max(usage.peak, usage.current)
        usage.highest = max(usage.highest, usage.peak)

    def __del__(self) -> None:
        self.usage.freed += self.size


class Allocator:
    """Get it from `allocator_of`."""

    def __init__(self) -> None:
        self.usage: dict[torch.device, Usage] = {}

    def count(self, storage: UntypedStorage, device: torch.device | None) -> None:
        """Count `storage` on `device`, unless that is no GPU or it is counted already."""
        usage = None if device is None else self.usage.get(device)
        if usage is None:
            return
        size = -(-storage.nbytes() // _GRANULE) * _GRANULE
        block = vars(storage).get(_BLOCK)
        if block is None or block.usage is not usage or block.size != size:
            storage_dict(storage)[_BLOCK] = _Block(usage, size)

    def count_tensors(self, values: Iterable[Any], untagged_on: torch.device | None = None) -> None:
        for tensor in tensors_in(values):
            for storage in backing_storages(tensor):
                self.count(storage, tags.storage_tag(storage) or untagged_on)

    def count_gradients(self, leaves: Iterable[Tensor]) -> None:
        with disable_torch_function():
            for leaf in leaves:
                self.count_tensors([leaf.grad], tags.tag_of(leaf))


def allocator_of(machine: Machine, *, from_zero: bool = False) -> Allocator:
    """The machine's allocator, which counts from now on if it has not yet.

    It starts with the tensors that are alive, unless `from_zero` says that the program has yet to begin.
    """
    with machine.lock:
        allocator = machine.part(Allocator)
        if not allocator.usage:
            allocator.usage = {device: Usage() for device in machine.devices}
            if not from_zero:
                _count_the_living(allocator)
            if machine.operations:
                machine.add_caveat(_LATE_START)
            machine.wrap_calls(_count_results)
            intercept(machine, moves.handlers() | factories.handlers(), partial(_count_copies, allocator))
            intercept_backward(machine, partial(_count_gradients, allocator))
    return allocator


def _count_the_living(allocator: Allocator) -> None:
    """A tagged storage has a Python object even if only a graph holds it. torch 2.9 hides those from `gc`."""
    living = gc.get_objects()
    for storage in (value for value in living if type(value) is UntypedStorage):
        allocator.count(storage, tags.storage_tag(storage))
    tensors = [value for value in living if type(value) in PLAIN_TYPES]
    allocator.count_tensors(tensors)
    with disable_torch_function():
        leaves = [tensor for tensor in tensors if tensor.is_leaf]
    allocator.count_gradients(leaves)


def _count_results(machine: Machine, device: torch.device, call: Callable[[], Any]) -> Any:
    result = call()
    machine.part(Allocator).count_tensors([result], device)
    return result


def _count_copies(allocator: Allocator, args: tuple[Any, ...], call: Callable[[], Any]) -> Any:
    result = call()
    allocator.count_tensors([result])
    return result


def _count_gradients(allocator: Allocator, args: tuple[Any, ...], backward: Callable[[], Any]) -> Any:
    gradients = backward()
    allocator.count_tensors([gradients])
    allocator.count_gradients(_leaves_behind(tensors_in(args[0])))
    return gradients


def _leaves_behind(roots: list[Tensor]) -> Iterator[Tensor]:
    return (node.variable for node in nodes_behind(roots) if hasattr(node, "variable"))
