"""Reaching a tensor's storage without anyone noticing."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor, UntypedStorage
from torch._C._autograd import _unsafe_set_version_counter


def disable_torch_function() -> AbstractContextManager[object]:
    """Hide torch calls from function modes and from tensor subclasses. No public API hides both."""
    context: AbstractContextManager[object] = torch._C.DisableTorchFunction()
    return context


def below_autograd() -> AbstractContextManager[object]:
    """Let operators write to a tensor with no trace in its graph or its count of versions."""
    context: AbstractContextManager[object] = torch._C._AutoDispatchBelowADInplaceOrView()
    return context


def storage_of(tensor: Tensor) -> UntypedStorage | None:
    """The one Python object for the tensor's memory, or None for a sparse or opaque tensor."""
    with disable_torch_function():
        try:
            return tensor.untyped_storage()
        except (NotImplementedError, RuntimeError):
            return None


def memory_of(tensor: Tensor) -> UntypedStorage | Tensor:
    """What views of a tensor have in common. A tensor with no storage stands for itself."""
    storage = storage_of(tensor)
    return tensor if storage is None else storage


def version_of(tensor: Tensor) -> int:
    """How often the tensor was written in place. Inference tensors keep no count."""
    with disable_torch_function():
        return 0 if tensor.is_inference() else tensor._version


def set_version(tensor: Tensor, version: int) -> None:
    """Wind the count back after undoing writes, so that a graph which saved the tensor stays valid."""
    if version_of(tensor) != version:
        with disable_torch_function():
            _unsafe_set_version_counter((tensor,), (version,))
