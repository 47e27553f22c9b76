"""Allocates for each operator that runs on a GPU what CUDA would allocate for it."""

import threading
import weakref
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from torchstray.compat.autograd import is_view, running_node
from torchstray.compat.backing import backing_storages
from torchstray.compat.operators import describe, takes_functions
from torchstray.devices.cuda.memory.fused_hook import are_dense, run_fused_backward
from torchstray.devices.cuda.memory.gpu import GpuMemory, Pointer
from torchstray.devices.cuda.memory.tracker import MemoryTracker, attach, keep_with, pointer_of
from torchstray.devices.cuda.memory.workspaces import (
    CUBLAS_OPERATORS,
    WORKSPACE_RULES,
    Workspace,
    cublas_workspace,
)
from torchstray.devices.operator_hook import OperatorCall, OperatorHook, Proceed
from torchstray.devices.placement import tensors_in
from torchstray.report.memory import MemoryKind

_IN_PLACE_WHEN_UNWATCHED = frozenset({"add", "index_add", "index_put", "scatter", "scatter_add"})
"""Autograd and `linear` use their in-place forms, except under a dispatch mode such as ours."""
_KEEP_FULL_STORAGE = frozenset({"mse_loss", "smooth_l1_loss"})
"""Their result is one number at the start of a storage as large as their input."""
_NO_WORKSPACE = Workspace()


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.is_in_linear = False
        self.caches_casts = False
        self.casts: dict[tuple[Pointer | None, int], Pointer] = {}
        """Autocast's cache of 16-bit weights, by each weight's memory and its offset there."""
        self.overwrite: tuple[weakref.ref[UntypedStorage], weakref.ref[UntypedStorage]] | None = None
        """The latest result that was given an operand's memory, and that operand."""


class MemoryHook(OperatorHook):
    composites = frozenset({"linear"})

    def __init__(self, tracker: MemoryTracker) -> None:
        self._tracker = tracker
        self._thread = _ThreadState()
        self._cublas_workspaces: dict[tuple[GpuMemory, bool], Pointer] = {}

    def clear_autocast_cache(self) -> None:
        self._thread.casts.clear()

    def wants(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        # Below autograd, where `run` is called, autocast always seems to be off.
        self._thread.caches_casts = (
            torch.is_autocast_enabled("cuda")
            and torch.is_autocast_cache_enabled()
            and not torch.is_inference_mode_enabled()
        )
        return True

    def run_composite(self, call: OperatorCall, proceed: Proceed) -> Any:
        self._thread.is_in_linear = True
        try:
            return proceed(call)
        finally:
            self._thread.is_in_linear = False

    def run(self, call: OperatorCall, proceed: Proceed) -> Any:
        tracker, gpu = self._tracker, self._tracker.gpus.get(call.device)
        if gpu is None:
            return proceed(call)
        self._check_overwrite()
        if (kept := tracker.thread.kept) is not None:
            result = proceed(call)
            for storage in _new_storages(call, tensors_in((result,))) if kept else ():
                keep_with(storage, kept)
            return result
        node = running_node() if call.in_backward else None
        if node is not None and run_fused_backward(node, tracker):
            return proceed(call)
        tracker.count_tensors(call.inputs, MemoryKind.ACTIVATIONS if call.in_backward else MemoryKind.OTHER)
        tracker.label([tensor for tensor in call.inputs if type(tensor) is Parameter], MemoryKind.WEIGHTS)
        result = proceed(call)
        results = tensors_in((result,))
        if made := _new_storages(call, results):
            self._allocate(gpu, call, results, made)
        if hasattr(node, "variable"):  # It is the node that fills a leaf's `grad`.
            tracker.label(results, MemoryKind.GRADIENTS)
        return result

    def _allocate(
        self, gpu: GpuMemory, call: OperatorCall, results: list[Tensor], made: list[UntypedStorage]
    ) -> None:
        name = _name_of(call.operator)
        if name == "_to_copy" and self._is_cached_cast(call, results[0]):
            return self._cast_once(gpu, call.inputs[0], made[0])
        if name in _IN_PLACE_WHEN_UNWATCHED and self._overwrite(call, made[0]):
            return None
        rule = WORKSPACE_RULES.get(name)
        workspace = rule(call, results, gpu.card) if rule and are_dense(call.inputs) else _NO_WORKSPACE
        gpu.allocate_each((), workspace.earlier)
        temporaries = gpu.allocate_each(workspace.copies)
        kind = MemoryKind.ACTIVATIONS if call.inputs else MemoryKind.OTHER
        for storage in made:
            size = call.inputs[0].nbytes if name in _KEEP_FULL_STORAGE else 0
            attach(storage, gpu.allocate(max(size, storage.nbytes()), kind))
        sizes = [size for size in workspace.buffers if not workspace.is_optional or gpu.has_room_for(size)]
        temporaries += [gpu.allocate(size) for size in sizes]
        # cuBLAS has a workspace for each thread, and on CUDA backward runs in a thread of its own.
        if name in CUBLAS_OPERATORS and (key := (gpu, call.in_backward)) not in self._cublas_workspaces:
            self._cublas_workspaces[key] = gpu.allocate(cublas_workspace(gpu.card), MemoryKind.OTHER)
        return None

    def _is_cached_cast(self, call: OperatorCall, result: Tensor) -> bool:
        source = call.inputs[0]
        is_weight = source.requires_grad and source.is_leaf and source.dtype is torch.float32
        return self._thread.caches_casts and not call.in_backward and is_weight and result.element_size() == 2

    def _cast_once(self, gpu: GpuMemory, weight: Tensor, cast: UntypedStorage) -> None:
        key = pointer_of(backing_storages(weight)[0]), int(weight.storage_offset())
        if key not in self._thread.casts:
            self._thread.casts[key] = gpu.allocate(cast.nbytes(), MemoryKind.WEIGHTS)
        attach(cast, self._thread.casts[key])

    def _overwrite(self, call: OperatorCall, result: UntypedStorage) -> bool:
        """Give the result its first operand's memory, as CUDA would if nothing else holds that."""
        target = call.inputs[0]
        if not (self._thread.is_in_linear or (call.in_backward and not is_view(target))):
            return False
        operand = backing_storages(target)[0]
        pointer = pointer_of(operand)
        if pointer is None or pointer.requested != result.nbytes() or not are_dense(call.inputs):
            return False
        attach(result, pointer)
        self._thread.overwrite = weakref.ref(result), weakref.ref(operand)
        return True

    def _check_overwrite(self) -> None:
        """If the operand outlived its operator, something did hold it, and the result needs new memory."""
        if self._thread.overwrite is None:
            return
        result, operand = (reference() for reference in self._thread.overwrite)
        self._thread.overwrite = None
        if result is not None and operand is not None and (shared := pointer_of(result)):
            attach(result, shared.gpu.allocate(shared.requested))


def _new_storages(call: OperatorCall, results: Sequence[Tensor]) -> list[UntypedStorage]:
    made = {id(storage): storage for tensor in results for storage in backing_storages(tensor)}
    for tensor in call.inputs:
        for storage in backing_storages(tensor):
            made.pop(id(storage), None)
    return list(made.values())


@cache
def _name_of(operator: Any) -> str:
    return "" if takes_functions(operator) else describe(operator).name.partition(".")[0]
