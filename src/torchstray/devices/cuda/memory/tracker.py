"""Ties each of the program's storages on a GPU to an allocation, which dies with it."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from torchstray.compat.backing import backing_storages, storage_dict
from torchstray.devices.cuda.memory.gpu import GpuMemory, Pointer
from torchstray.devices.cuda.memory.history import Allocation
from torchstray.devices.machine import Machine
from torchstray.devices.placement import storage_place, tensors_in
from torchstray.report.memory import MemoryKind

_POINTER = "_torchstray_pointer"
"""On a storage: its size when it was counted, and the pointer that stands for it."""
_KEPT = "_torchstray_kept"
"""On a storage that only the CPU makes: the pointers that CUDA holds for as long as this one is held."""


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.kept: list[Pointer] | None = None
        """None unless the tracker is `muted`. Then, the pointers that each new storage keeps alive."""
        self.unclaimed: list[Pointer] = []
        """Gradients that a fused kernel has allocated, and whose tensors we have yet to see."""


class MemoryTracker:
    """Get it from `tracking.tracker_of`."""

    def __init__(self, machine: Machine) -> None:
        self.gpus = {device: GpuMemory(machine, device) for device in machine.devices}
        self.thread = _ThreadState()

    def count(self, storage: UntypedStorage, device: torch.device | None, kind: MemoryKind) -> Pointer | None:
        """Allocate for a storage, unless that has been done, only the CPU makes it, or it is on no GPU."""
        gpu = None if device is None else self.gpus.get(device)
        attributes = storage_dict(storage)
        if gpu is None:
            attributes.pop(_POINTER, None)
            return None
        if _KEPT in attributes:
            return None
        size, known = storage.nbytes(), attributes.get(_POINTER)
        if known is not None and known[1].gpu is gpu and known[0] == size:
            pointer: Pointer = known[1]
            return pointer
        if known is not None and known[1].allocation is not None:  # It was resized, or has moved.
            kind = known[1].allocation.kind
        pointer = self._claim(gpu, size) or gpu.allocate(size, kind)
        attach(storage, pointer)
        return pointer

    def count_tensors(self, values: Iterable[Any], kind: MemoryKind) -> list[Pointer]:
        """`count` the tensors among `values`, each on its own device."""
        storages = (storage for tensor in tensors_in(values) for storage in backing_storages(tensor))
        pointers = (self.count(storage, storage_place(storage), kind) for storage in storages)
        return [pointer for pointer in pointers if pointer is not None]

    def label(self, values: Iterable[Any], kind: MemoryKind) -> None:
        """Say what the tensors among `values` are for."""
        for pointer in self.count_tensors(values, kind):
            if pointer.allocation is not None and pointer.allocation.kind is not kind:
                pointer.gpu.change_kind(pointer.allocation, kind)

    @contextmanager
    def muted(self, kept: list[Pointer] | None = None) -> Iterator[None]:
        """Count nothing that operators make, since the CPU runs other operators than CUDA would.

        `kept` is what CUDA saves for backward. It stays allocated while any storage made in here is alive.
        """
        previous, self.thread.kept = self.thread.kept, kept or []
        try:
            yield
        finally:
            self.thread.kept = previous

    def _claim(self, gpu: GpuMemory, size: int) -> Pointer | None:
        unclaimed = self.thread.unclaimed
        for index, pointer in enumerate(unclaimed):
            if pointer.gpu is gpu and pointer.requested == size:
                return unclaimed.pop(index)
        return None


def attach(storage: UntypedStorage, pointer: Pointer) -> None:
    attributes = storage_dict(storage)
    attributes[_POINTER] = storage.nbytes(), pointer
    attributes.pop(_KEPT, None)


def keep_with(storage: UntypedStorage, pointers: list[Pointer]) -> None:
    storage_dict(storage)[_KEPT] = pointers


def pointer_of(storage: UntypedStorage) -> Pointer | None:
    known = vars(storage).get(_POINTER)
    return None if known is None else known[1]


def allocations_held_by(tensor: Tensor) -> Iterator[Allocation]:
    for storage in backing_storages(tensor):
        for pointer in (pointer_of(storage), *vars(storage).get(_KEPT, ())):
            if pointer is not None and pointer.allocation is not None:
                yield pointer.allocation
