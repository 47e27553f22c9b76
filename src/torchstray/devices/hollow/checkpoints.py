"""Saving and loading hollow tensors, in no time and next to no disk."""

import json
import os
import struct
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import astuple
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from torchstray.compat import internals
from torchstray.compat.backing import as_bytes
from torchstray.compat.late_patching import PatchesFor
from torchstray.compat.patching import Patch
from torchstray.devices.backend import Function
from torchstray.devices.hollow.pages import LARGE, hollow_storage
from torchstray.devices.machine import Machine
from torchstray.devices.replacing import around, around_internal
from torchstray.state.values import STAND_IN, Hollow, Range, hollow_of, set_values, values_in

_INDEX = "torchstray_values.json"
"""A record in the archive: for each storage without real values, what it is like, or null for stand-ins."""
_MAPPED_FROM = 16 * 2**20
"""A file of this many bytes is mapped, not read."""
_REASON = "A hollow tensor has nothing to write, and a real checkpoint must not fill the memory."


def patches() -> Iterator[Patch]:
    yield around(torch, "save", _save, _REASON)
    yield around(torch, "load", _load, _REASON)
    yield around_internal(internals.WRITE_ARCHIVE, _write_archive)
    yield around_internal(internals.READ_ARCHIVE, _read_archive)


def _save(machine: Machine, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Only the archive format can leave a storage out. Pickling a tensor asks for the older one."""
    kwargs.pop("_use_new_zipfile_serialization", None)
    return original(*args, **kwargs)


def _load(machine: Machine, original: Function, /, f: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(f, str | os.PathLike) and _is_large_archive(Path(f)):
        kwargs["mmap"] = True
    return original(f, *args, **kwargs)


def _is_large_archive(path: Path) -> bool:
    if not path.is_file() or path.stat().st_size < _MAPPED_FROM or not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return all(record.compress_type == zipfile.ZIP_STORED for record in archive.infolist())


class _Writer:
    def __init__(self, archive: Any) -> None:
        self._archive = archive
        self.index: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._archive, name)

    def write_record(self, name: str, data: Any, size: int) -> None:
        values = values_in(data) if isinstance(data, UntypedStorage) else None
        if isinstance(values, Hollow):
            self.index[name] = astuple(values)
            data, size = "", 0
        elif values:
            self.index[name] = None
        self._archive.write_record(name, data, size)


def _write_archive(machine: Machine, original: Function, value: Any, archive: Any, /, *args: Any) -> None:
    writer = _Writer(archive)
    original(value, writer, *args)
    text = json.dumps(writer.index)
    archive.write_record(_INDEX, text, len(text))


class _Reader:
    def __init__(self, archive: Any) -> None:
        self._archive = archive
        self._index = json.loads(archive.get_record(_INDEX))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._archive, name)

    def get_storage_from_record(self, name: str, size: int, kind: Any) -> Any:
        if hollow := self._index.get(name):
            like, *others = hollow
            return as_bytes(hollow_storage(size, Hollow(Range(*like), *others)))
        record = self._archive.get_storage_from_record(name, size, kind)
        if name in self._index:
            set_values(record.untyped_storage(), STAND_IN)
        return record


def _read_archive(machine: Machine, original: Function, archive: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not archive.has_record(_INDEX):
        return original(archive, *args, **kwargs)
    # It is read and not mapped, because the job may write over it while its tensors are in use.
    return original(_Reader(archive), *args, **kwargs | {"overall_storage": None})


def _safetensors(module: ModuleType) -> Iterator[Patch]:
    def save_file(
        machine: Machine, original: Function, /, tensors: Any, filename: Any, metadata: Any = None
    ) -> None:
        if _can_have_holes(tensors):
            _write_with_holes(module, tensors, Path(filename), metadata)
        else:
            original(tensors, filename, metadata)

    yield around(module, "save_file", save_file, _REASON)


def _can_have_holes(tensors: Any) -> bool:
    """False where no tensor is hollow, and where safetensors would refuse them before it writes."""
    if not isinstance(tensors, dict) or not all(isinstance(each, Tensor) for each in tensors.values()):
        return False
    dense = [each for each in tensors.values() if each.layout is torch.strided and each.is_contiguous()]
    addresses = [each.data_ptr() for each in dense if each.numel()]
    return len(dense) == len(tensors) and len(set(addresses)) == len(addresses) and any(map(_is_hole, dense))


def _is_hole(tensor: Tensor) -> bool:
    return hollow_of(tensor) is not None or (tensor.is_floating_point() and tensor.numel() >= 32 * LARGE)


def _write_with_holes(module: Any, tensors: Mapping[str, Tensor], path: Path, metadata: Any) -> None:
    """A valid file, in which each large tensor is a hole that reads as zeros."""
    stubs = {name: each.new_empty(0) if _is_hole(each) else each for name, each in tensors.items()}
    small = module.save(stubs, metadata)
    (length,) = struct.unpack_from("<Q", small)
    header, data = json.loads(small[8 : 8 + length]), small[8 + length :]
    pieces, end = {}, 0
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].element_size()):
        pieces[end] = data[slice(*header[name]["data_offsets"])]
        header[name] |= {"shape": list(tensor.shape), "data_offsets": [end, end + tensor.nbytes]}
        end += tensor.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        start = file.write(struct.pack("<Q", len(text)) + text)
        for offset, piece in pieces.items():
            file.seek(start + offset)
            file.write(piece)
        file.truncate(start + end)


LATE_PATCHES: dict[str, PatchesFor] = {"safetensors.torch": _safetensors}
