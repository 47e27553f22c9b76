"""Where a tensor is, and which line made it.

Both are attributes of the tensor's storage. That Python object lives as long as the memory does, so views,
`.data`, `detach`, `Parameter(x)`, saved tensors and `param.data = y` all carry them for free.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor, UntypedStorage

from torchstray.compat.backing import backing_storages, real_device, storage_dict
from torchstray.compat.frames import Site, caller_site, line_of
from torchstray.report.finding import Location

_SITE = "_torchstray_site"
_PINNED = "_torchstray_pinned"
_NO_SIMULATION = "_torchstray_nowhere"

_key = _NO_SIMULATION


def interned(kind: str, index: int | None = None) -> torch.device:
    """The one object for a device, so that tags compare by identity."""
    return _device(kind, index)


@cache
def _device(kind: str, index: int | None) -> torch.device:
    return torch.device(kind if index is None else f"{kind}:{index}")


CPU = interned("cpu")


@contextmanager
def kept_under(key: str) -> Iterator[None]:
    """Keep devices in the attribute `key`. Each sort of machine has its own, and sees no other's."""
    global _key
    _key = key
    try:
        yield
    finally:
        _key = _NO_SIMULATION


def device_of(tensor: Tensor) -> torch.device:
    """The simulated device. For an untagged tensor, and outside a simulation, the real one."""
    return tag_of(tensor) or real_device(tensor)


def site_of(tensor: Tensor) -> Location | None:
    """The line outside torch and torchstray that made the tensor's storage, if a simulation saw it made."""
    site = instruction_of(tensor)
    return None if site is None else location_at(site)


def location_at(site: Site) -> Location:
    """The line of an instruction."""
    return Location(site[0].co_filename, line_of(site))


def instruction_of(tensor: Tensor) -> Site | None:
    """The very instruction of that line."""
    storages = backing_storages(tensor)
    return vars(storages[0]).get(_SITE) if storages else None


def tag_of(tensor: Tensor) -> torch.device | None:
    storages = backing_storages(tensor)
    return storage_tag(storages[0]) if storages else None


def storage_tag(storage: UntypedStorage) -> torch.device | None:
    return vars(storage).get(_key)


def tag(tensor: Tensor, device: torch.device) -> None:
    """Put a tensor, and all that shares its storage, on an interned `device`. Its site stays as it is."""
    for storage in backing_storages(tensor):
        tag_storage(storage, device)


def tag_storage(storage: UntypedStorage, device: torch.device) -> None:
    storage_dict(storage)[_key] = device


def tag_new(tensor: Tensor, device: torch.device) -> bool:
    """Say that the calling line made `tensor` on `device`, unless it has a tag. Gives whether it was new."""
    untagged = [storage for storage in backing_storages(tensor) if storage_tag(storage) is None]
    for storage in untagged:
        tag_new_storage(storage, device)
    return bool(untagged)


def tag_new_storage(storage: UntypedStorage, device: torch.device) -> None:
    attributes = storage_dict(storage)
    attributes[_key] = device
    attributes[_SITE] = caller_site()


def inherit_site(copy: UntypedStorage, original: UntypedStorage) -> None:
    if site := vars(original).get(_SITE):
        storage_dict(copy)[_SITE] = site


def pin(tensor: Tensor) -> None:
    for storage in backing_storages(tensor):
        storage_dict(storage)[_PINNED] = True


def is_pinned(tensor: Tensor) -> bool:
    return any(_PINNED in vars(storage) for storage in backing_storages(tensor))
