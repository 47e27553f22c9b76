"""The storages that hold a tensor's values, for every kind of tensor."""

import ctypes
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._C import DisableTorchFunction, _functorch
from torch.nn import Parameter

PLAIN_TYPES = frozenset({Tensor, Parameter})

untyped_storage = torch._C.TensorBase.untyped_storage
"""Unbound, so that no subclass's override runs. It raises RuntimeError for a tensor that has no storage."""

set_storage = torch._C.TensorBase.set_
from_buffer = torch._C._VariableFunctions.frombuffer
"""Torch's own, whatever has been put in their place."""

_untrack = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyObject_GC_UnTrack", ctypes.pythonapi))


def _shielded_attributes(storage: UntypedStorage) -> dict[str, Any]:
    _untrack(storage)
    return vars(storage)


storage_dict = vars if torch.__version__ >= "2.13" else _shielded_attributes
"""A storage's attributes, to write to. In older versions, the garbage collector wipes them if Python's
last reference to the storage is in a cycle, though a tensor holds it. So it is hidden from the collector."""


def backing_storages(tensor: Tensor) -> list[UntypedStorage]:
    """The storage of the values comes first. Empty for a tensor that is not really on the CPU."""
    with DisableTorchFunction():
        return _storages(tensor)


def dense_storage(tensor: Tensor) -> UntypedStorage | None:
    """The storage of an ordinary strided tensor on the CPU. Call it with torch functions disabled."""
    if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return None
    return untyped_storage(tensor) if torch._C._has_storage(tensor) and not tensor._is_zerotensor() else None


def as_bytes(storage: UntypedStorage) -> Tensor:
    """A tensor of all the bytes of `storage`, which no mode sees made."""
    with DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return set_storage(torch._C._VariableFunctions.empty(0, dtype=torch.uint8, device="cpu"), storage)


def bytes_of(data: Tensor | UntypedStorage) -> bytes:
    """The contents of a storage, or of a tensor of bytes, read without any mode seeing it."""
    with DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return bytes((data if isinstance(data, Tensor) else as_bytes(data)).tolist())


def tensor_of(data: bytes | bytearray, length: int | None = None) -> Tensor:
    """A tensor of the first `length` bytes, in a storage that holds them all. No mode sees it made."""
    with DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return from_buffer(bytearray(data), dtype=torch.uint8).clone()[:length].detach()


def real_device(tensor: Tensor) -> torch.device:
    with DisableTorchFunction():
        return tensor.device


def unwrap_storage(typed: torch.TypedStorage) -> UntypedStorage:
    """`typed.untyped()`, without its warning of deprecation."""
    storage: UntypedStorage = typed._untyped_storage
    return storage


def unshare_parts(copy: Tensor, original: Tensor) -> None:
    """A wrapper subclass that is copied within the CPU may keep some of its parts, such as jagged offsets."""
    if not hasattr(type(copy), "__tensor_flatten__"):
        return
    from torch.nested._internal.nested_tensor import _tensor_symint_registry as ragged_sizes

    for name in copy.__tensor_flatten__()[0]:  # type: ignore[attr-defined]
        part = getattr(copy, name)
        if isinstance(part, Tensor) and part.numel() > 0 and id(part) == id(getattr(original, name, None)):
            setattr(copy, name, part.clone())
            if part in ragged_sizes:
                ragged_sizes[getattr(copy, name)] = ragged_sizes[part]


def _storages(tensor: Tensor) -> list[UntypedStorage]:
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    if _functorch.is_legacy_batchedtensor(tensor):
        tensor = _unbatched(tensor)
    if not tensor.is_cpu or tensor.is_mkldnn:
        return []
    if type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided and torch._C._has_storage(tensor):
        return [untyped_storage(tensor)]
    if parts := _parts(tensor):
        return [storage for part in parts for storage in _storages(part)]
    return [untyped_storage(tensor)] if torch._C._has_storage(tensor) else []


def _unbatched(tensor: Tensor) -> Tensor:
    """What is inside a tensor of the older vmap, which batched gradients and vectorised Jacobians use."""
    with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableTorchDispatch():
        level = 0
        while _functorch.is_legacy_batchedtensor(tensor):
            tensor = torch._remove_batch_dim(tensor, level, 1, 0)
            level += 1
    return tensor


def _parts(tensor: Tensor) -> list[Tensor]:
    """The tensors inside a sparse tensor or a wrapper subclass."""
    if hasattr(type(tensor), "__tensor_flatten__"):
        names, _ = tensor.__tensor_flatten__()  # type: ignore[attr-defined]
        parts = (getattr(tensor, name) for name in names)
        # A jagged tensor keeps sequence lengths in the shapes of empty tensors, which are on no device.
        return [part for index, part in enumerate(parts) if _holds_values(part, first=index == 0)]
    if tensor.layout in (torch.strided, torch.jagged):
        return []
    # Looking inside is not part of the program, so neither autograd nor a dispatch mode may see it.
    with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableTorchDispatch():
        if tensor.layout is torch.sparse_coo:
            return [tensor._values(), tensor._indices()]
        if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
            return [tensor.values(), tensor.crow_indices(), tensor.col_indices()]
        return [tensor.values(), tensor.ccol_indices(), tensor.row_indices()]


def _holds_values(part: object, *, first: bool) -> bool:
    return isinstance(part, Tensor) and (first or part.numel() > 0)
