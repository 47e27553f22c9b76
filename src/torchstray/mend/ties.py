"""Keeping memory shared between models that move one by one.

A move of one model never changes the other. It leaves a note on the old storage of where the data went, and
the other joins it there, if it is later moved to the same device and dtype.
"""

import weakref
from collections.abc import Container
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn

from torchstray.compat.backing import storage_dict
from torchstray.compat.conversion import Convert
from torchstray.compat.storage import storage_of
from torchstray.mend.storage_groups import Geometry, memory_key

TIE = "_torchstray_tie"
"""The attribute of a storage that several models use."""
_HOLDER = "_torchstray_holder"


class _Copy(NamedTuple):
    source: Geometry
    source_dtype: torch.dtype
    storage: weakref.ref[UntypedStorage]
    start: int
    device: torch.device
    dtype: torch.dtype


@dataclass
class _Tie:
    copies: list[_Copy] = field(default_factory=list)


def note_holder(tensor: Tensor, holder: nn.Module, same_model: Container[int]) -> None:
    """Mark the tensor's memory as tied, if a repaired module whose id is not in `same_model` has it too."""
    if memory_key(tensor) is None or (storage := storage_of(tensor)) is None:
        return
    earlier = vars(storage).get(_HOLDER, lambda: None)()
    if earlier is None:
        storage_dict(storage)[_HOLDER] = weakref.ref(holder)
    elif id(earlier) not in same_model:
        mark_tied(tensor)


def mark_tied(tensor: Tensor) -> None:
    if (storage := storage_of(tensor)) is not None:
        storage_dict(storage).setdefault(TIE, _Tie())


def keeping_ties(convert: Convert) -> Convert:
    """`convert`, but tied memory that another model has already taken to the same place is used again."""

    def convert_or_join(tensor: Tensor) -> Tensor:
        result, storage = convert(tensor), storage_of(tensor)
        tie = None if storage is None else vars(storage).get(TIE)
        if tie is None or not _is_plain_copy(tensor, result):
            return result
        for copy in tie.copies:
            if copy.storage() is storage_of(result):
                return result
            # A model that was written to since, as by loading a checkpoint, must keep its own values.
            if (joined := _view_in(copy, tensor, result)) is not None and torch.equal(joined, result):
                return joined
        _remember(tie, tensor, result)
        return result

    return convert_or_join


def _is_plain_copy(tensor: Tensor, result: Tensor) -> bool:
    if (tensor.device, tensor.dtype) == (result.device, result.dtype) or result.requires_grad:
        return False
    return not (tensor.is_meta or result.is_meta) and None not in (memory_key(tensor), memory_key(result))


def _remember(tie: _Tie, tensor: Tensor, result: Tensor) -> None:
    source, target, storage = Geometry.of(tensor), Geometry.of(result), storage_of(result)
    if storage is not None and source.strides == target.strides:  # So it has no gaps, and the same layout.
        copy = _Copy(source, tensor.dtype, weakref.ref(storage), target.start, result.device, result.dtype)
        tie.copies = [*(each for each in tie.copies if each.storage() is not None), copy]
        mark_tied(result)


def _view_in(copy: _Copy, tensor: Tensor, result: Tensor) -> Tensor | None:
    wanted, storage = Geometry.of(tensor), copy.storage()
    is_alike = (copy.source_dtype, copy.device, copy.dtype) == (tensor.dtype, result.device, result.dtype)
    if storage is None or not is_alike or wanted.start < copy.source.start or wanted.end > copy.source.end:
        return None
    start = copy.start + wanted.start - copy.source.start
    return result.new_empty(0).set_(storage, start, wanted.shape, wanted.strides)
