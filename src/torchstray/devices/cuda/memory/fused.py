"""What CUDA allocates for the operators that it runs as one kernel, and that the CPU takes apart.

Each function here allocates as the kernel does, in its order. A pointer that is dropped is freed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from torchstray.devices.cuda.memory.gpu import GpuMemory, Pointer

FLOAT_BYTES = 4
_GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}


@dataclass(frozen=True)
class FusedMemory:
    result: Pointer
    """The operator's first result."""
    saved: Sequence[Pointer] = ()
    """What the kernel has made, and keeps for backward."""
    saved_inputs: Sequence[Tensor] = ()
    backward: Callable[[], Sequence[Pointer]] | None = None
    """Allocates as backward does, and gives the inputs' gradients. None if the CPU's backward is alike."""
    unsaved_inputs: Sequence[Tensor] = ()
    """Those that the CPU's kernel keeps for backward, and CUDA's does not."""


def dropout(gpu: GpuMemory, source: Tensor, p: float, train: bool) -> FusedMemory | None:
    """It keeps a mask of bools, where the CPU keeps one of floats."""
    if not (train and 0 < p < 1 and source.numel()):
        return None
    mask = gpu.allocate(source.numel())
    return FusedMemory(gpu.allocate(source.nbytes), [mask])


def rms_norm(
    gpu: GpuMemory, source: Tensor, shape: Sequence[int], weight: Tensor | None = None, *_: Any
) -> FusedMemory | None:
    if not source.numel() or (weight is not None and weight.dtype != source.dtype):
        return None
    result, scales = gpu.allocate(source.nbytes), gpu.allocate(source.numel() // prod(shape) * FLOAT_BYTES)
    sizes = [tensor.nbytes for tensor in (source, weight) if tensor is not None and tensor.requires_grad]
    return FusedMemory(result, [scales], [source], partial(gpu.allocate_each, sizes))


def softmax(gpu: GpuMemory, source: Tensor, dim: int, dtype: torch.dtype | None = None) -> FusedMemory | None:
    """From float16 to float32, the kernel widens as it reads, where the CPU makes a copy first."""
    if (source.dtype, dtype) != (torch.float16, torch.float32):
        return None
    result = gpu.allocate(source.numel() * FLOAT_BYTES)
    return FusedMemory(result, [result], (), partial(gpu.allocate_each, [source.nbytes], [result.requested]))


def cell(gpu: GpuMemory, source: Tensor, state: Tensor | Sequence[Tensor], *weights: Any) -> FusedMemory:
    """An LSTM's or a GRU's. It keeps the gates of its input and of its state, and a workspace."""
    states = [state] if isinstance(state, Tensor) else list(state)
    gates, workspace = (3, 5) if isinstance(state, Tensor) else (4, 4)
    saved = gpu.allocate_each([count * states[0].nbytes for count in (gates, gates, workspace)])
    operands = [source, *states, *(weight for weight in weights if weight is not None)]
    sizes = [tensor.nbytes for tensor in operands if tensor.requires_grad]
    backward = partial(gpu.allocate_each, sizes, [gates * states[0].nbytes])
    return FusedMemory(gpu.allocate(states[0].nbytes), saved, [source, *states], backward)


def recurrent(name: str, gpu: GpuMemory, tokens: Tensor, *others: Any) -> FusedMemory:
    """An estimate, since cuDNN cannot be asked: it keeps each step's gates, its cell and its output."""
    is_packed = isinstance(others[2], list | tuple)  # Then the batch's sizes come first.
    state, weights, _, layers, _, _, is_bidirectional = others[is_packed : is_packed + 7]
    states = state if isinstance(state, list | tuple) else [state]
    rows = prod(tokens.shape[:-1]) * (1 + is_bidirectional) * tokens.element_size()
    gates = rows * states[-1].size(-1) * _GATES[name]
    result = gpu.allocate(rows * states[0].size(-1))
    workspace = gpu.allocate(gates)
    is_training = any(tensor.requires_grad for tensor in (tokens, *weights)) and torch.is_grad_enabled()
    reserve = gpu.allocate(is_training * layers * (gates + 2 * rows * states[-1].size(-1)))
    del workspace
    sizes = [tensor.nbytes for tensor in (tokens, *weights) if tensor.requires_grad]
    return FusedMemory(result, [result, reserve], [tokens], partial(gpu.allocate_each, sizes, [gates]))
