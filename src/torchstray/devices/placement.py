"""The devices of tensors that only operator hooks see, such as the temporaries of a backward formula.

They get a mark of their own and not a tag, since a tag would change which mixes the simulator lets through.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from torchstray.compat.backing import backing_storages, real_device, storage_dict
from torchstray.state import tags
from torchstray.state.tags import CPU

_PLACE = "_torchstray_place"


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """The tensors among `values`, and in the lists and tuples among them."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def place(results: Any, device: torch.device, besides: Sequence[Tensor] = ()) -> None:
    """Say that the tensors in `results` are on `device`, except for views of those in `besides`."""
    given = [storage for tensor in besides for storage in backing_storages(tensor)]
    for tensor in tensors_in((results,)):
        for storage in backing_storages(tensor):
            if not any(storage is each for each in given):
                storage_dict(storage)[_PLACE] = device


def place_of(tensor: Tensor) -> torch.device | None:
    """The tensor's tag, or else where an operator hook saw it made. None if neither is known."""
    for storage in backing_storages(tensor):
        return storage_place(storage)
    real = real_device(tensor)
    return None if real == CPU else tags.interned(real.type, real.index)


def storage_place(storage: UntypedStorage) -> torch.device | None:
    return tags.storage_tag(storage) or vars(storage).get(_PLACE)
