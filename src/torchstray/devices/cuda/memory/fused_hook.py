"""Counts CUDA's allocations for a fused operator, in place of those that the CPU makes to compute it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchstray.compat.autograd import next_node_number, nodes_behind, running_pass
from torchstray.compat.backing import PLAIN_TYPES, backing_storages
from torchstray.compat.operators import RECURRENT_OVERLOADS, describe
from torchstray.devices.cuda.memory import fused
from torchstray.devices.cuda.memory.attention import attention
from torchstray.devices.cuda.memory.gpu import Pointer
from torchstray.devices.cuda.memory.tracker import MemoryTracker, attach
from torchstray.devices.operator_hook import OperatorCall, OperatorHook, Proceed
from torchstray.devices.placement import tensors_in
from torchstray.report.memory import MemoryKind

_OPERATORS: dict[str, Callable[..., fused.FusedMemory | None]] = {
    "dropout": fused.dropout,
    "rms_norm": fused.rms_norm,
    **dict.fromkeys(("softmax.int", "log_softmax.int"), fused.softmax),
    **dict.fromkeys(("lstm_cell", "gru_cell"), fused.cell),
    "scaled_dot_product_attention": attention,
    **{name: partial(fused.recurrent, name.partition(".")[0]) for name in RECURRENT_OVERLOADS},
}
_BACKWARD = "torchstray_fused_memory"
"""In the metadata of each node that the CPU made of one fused operator."""


@dataclass
class _FusedBackward:
    allocate: Callable[[], Sequence[Pointer]]
    done_in: int | None = None
    """The latest backward pass for which it has allocated."""


class FusedMemoryHook(OperatorHook):
    composites = frozenset(_OPERATORS)

    def __init__(self, tracker: MemoryTracker) -> None:
        self._tracker = tracker

    def run_composite(self, call: OperatorCall, proceed: Proceed) -> Any:
        tracker, gpu = self._tracker, self._tracker.gpus.get(call.device)
        if gpu is None or tracker.thread.kept is not None or not are_dense(call.inputs):
            return proceed(call)
        memory = _OPERATORS[describe(call.operator).name](gpu, *call.args, **call.kwargs)
        if memory is None:
            return proceed(call)
        first_node = next_node_number()
        with tracker.muted([*memory.saved, *tracker.count_tensors(memory.saved_inputs, MemoryKind.OTHER)]):
            result = proceed(_on_copies(call, memory.unsaved_inputs))
        results = tensors_in((result,))
        for index, tensor in enumerate(results):
            storage = backing_storages(tensor)[0]
            attach(storage, gpu.allocate(storage.nbytes()) if index else memory.result)
        if memory.backward is not None:
            backward = _FusedBackward(memory.backward)
            for node in nodes_behind(results, since=first_node):
                node.metadata[_BACKWARD] = backward
        return result


def _on_copies(call: OperatorCall, unsaved: Sequence[Tensor]) -> OperatorCall:
    """The CPU's graph then holds copies that are not counted, and the originals can be freed."""
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in unsaved)):
        return call
    args = [value.clone() if any(value is tensor for tensor in unsaved) else value for value in call.args]
    return replace(call, args=args, inputs=tensors_in((*args, *call.kwargs.values())))


def run_fused_backward(node: Any, tracker: MemoryTracker) -> bool:
    """Whether the node is part of a fused operator. The first part to run allocates for all."""
    backward: _FusedBackward | None = node.metadata.get(_BACKWARD)
    if backward is not None and backward.done_in != running_pass():
        backward.done_in = running_pass()
        tracker.thread.unclaimed.clear()
        tracker.thread.unclaimed += backward.allocate()
    return backward is not None


def are_dense(tensors: Sequence[Tensor]) -> bool:
    return all(
        type(each) in PLAIN_TYPES and each.layout is torch.strided and not each.is_nested for each in tensors
    )
