"""Storage on pages that cost nothing until they are touched."""

import itertools
import mmap
import os
import sys
from collections.abc import Iterator
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from torchstray.compat.backing import from_buffer, set_storage, storage_dict, untyped_storage
from torchstray.compat.kernels import unseen_by_dispatch_modes
from torchstray.compat.patching import Patch
from torchstray.compat.storage import disable_torch_function
from torchstray.devices import machine as machines
from torchstray.devices.backend import Function
from torchstray.devices.cuda.memory.tracking import count_resized
from torchstray.devices.machine import Machine
from torchstray.devices.replacing import around, simulated_function
from torchstray.state import tags
from torchstray.state.values import Hollow, Range, set_values, values_in

LARGE = 2**16
"""A tensor with fewer elements is never hollow."""
LARGE_BYTES = 4 * LARGE

# Without it, Linux refuses a mapping that is larger than memory, and refuses to fork a process that has one.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_STATED_SIZE = "_torchstray_stated_size"
_REASON = "A large storage must take no memory."

new_seed = itertools.count(1).__next__


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    elements: int
    """Of its storage."""

    @property
    def size(self) -> int:
        return self.elements * self.dtype.itemsize


def hollow_tensor(layout: Layout, values: Hollow) -> Tensor:
    """Call it below autograd."""
    tensor = from_buffer(_pages(layout.size), dtype=layout.dtype)
    set_values(untyped_storage(tensor), values)
    return tensor.as_strided_(layout.shape, layout.stride)


def hollow_storage(size: int, values: Hollow | None) -> UntypedStorage:
    """With None, it is real and full of zeros."""
    storage = _storage_on(_pages(size))
    set_values(storage, values)
    return storage


def make_hollow(target: Tensor, layout: Layout, like: Range) -> None:
    """Give `target` new, hollow storage on the same device."""
    device = tags.tag_of(target)
    set_storage(target, hollow_storage(layout.size, Hollow(like, new_seed())), 0, layout.shape, layout.stride)
    if device is not None:
        tags.tag_new(target, device)


def _pages(size: int, descriptor: int = -1) -> mmap.mmap:
    if sys.platform == "win32":
        return mmap.mmap(descriptor, size, access=mmap.ACCESS_COPY)
    return mmap.mmap(descriptor, size, flags=mmap.MAP_PRIVATE | _NO_RESERVE)


def _storage_on(pages: mmap.mmap) -> UntypedStorage:
    with disable_torch_function(), unseen_by_dispatch_modes():
        storage: UntypedStorage = untyped_storage(from_buffer(pages, dtype=torch.uint8))
    return storage


def patches() -> Iterator[Patch]:
    for name, simulated in (("__new__", _new), ("from_file", _from_file)):
        function = simulated_function(getattr(UntypedStorage, name), simulated)
        yield Patch(UntypedStorage, name, staticmethod(function), _REASON)
    yield Patch(
        UntypedStorage,
        "_new_shared",
        staticmethod(simulated_function(UntypedStorage._new_shared, _new_shared)),
        "A worker collates its batch into shared memory, which is reserved at once.",
    )
    yield around(ForkingPickler, "reducer_override", _reduce, "Sharing a storage copies it.")
    yield around(
        UntypedStorage, "resize_", _resize, "Mapped pages cannot be resized, and FSDP frees them so."
    )
    for name in ("size", "nbytes"):
        yield around(UntypedStorage, name, _size, "It must agree with `resize_`.")


def _new(machine: Machine, original: Function, kind: type, /, *args: Any, **kwargs: Any) -> Any:
    is_large = kind is UntypedStorage and len(args) == 1 and type(args[0]) is int and args[0] >= LARGE_BYTES
    if not is_large or kwargs.keys() - {"device"}:
        return original(kind, *args, **kwargs)
    device = machine.resolve(kwargs.get("device") or "cpu")
    if device.type == "meta":
        return original(kind, *args, **kwargs)
    storage = hollow_storage(args[0], None)
    if machine.is_accelerator(device):
        tags.tag_new_storage(storage, device)
    return storage


def _new_shared(machine: Machine, original: Function, size: int, /, **kwargs: Any) -> Any:
    """If it ends up with real values, it moves to shared memory when it is sent."""
    return hollow_storage(size, None) if size >= LARGE_BYTES else original(size, **kwargs)


def _from_file(
    machine: Machine, original: Function, /, filename: Any, shared: bool = False, nbytes: int = 0
) -> Any:
    """torch's own private mapping of a file is refused if the file is larger than memory."""
    if shared or nbytes < LARGE_BYTES:
        return original(filename, shared, nbytes)
    with Path(os.fsdecode(filename)).open("rb") as file:
        return _storage_on(_pages(nbytes, file.fileno()))


def _reduce(machine: Machine, original: Function, pickler: ForkingPickler, value: object) -> Any:
    if isinstance(value, UntypedStorage) and isinstance(values := values_in(value), Hollow):
        return _receive, (value.nbytes(), values, str(tags.storage_tag(value) or tags.CPU))
    return original(pickler, value)


def _receive(size: int, values: Hollow, device: str) -> UntypedStorage:
    storage = hollow_storage(size, values)
    if machines.running is not None and device != "cpu":
        tags.tag_new_storage(storage, machines.running.resolve(device))
    return storage


def _resize(machine: Machine, original: Function, storage: UntypedStorage, size: int) -> Any:
    """The pages stay, and only the size that Python is told changes."""
    if storage.resizable() or not isinstance(values_in(storage), Hollow):
        return original(storage, size)
    storage_dict(storage)[_STATED_SIZE] = size
    count_resized(machine, storage)
    return storage


def _size(machine: Machine, original: Function, storage: UntypedStorage) -> Any:
    stated = vars(storage).get(_STATED_SIZE)
    return original(storage) if stated is None else stated
