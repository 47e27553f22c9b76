"""What each of CUDA's kernels for `scaled_dot_product_attention` allocates.

As in `fused`, each function allocates in the kernel's order, and a pointer that is dropped is freed.
"""

from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from torchstray.devices.cuda.attention import Attention, AttentionKernel, AttentionSettings, choose_kernel
from torchstray.devices.cuda.memory.allocator import round_up
from torchstray.devices.cuda.memory.fused import FLOAT_BYTES, FusedMemory
from torchstray.devices.cuda.memory.gpu import GpuMemory


class _Sizes(Attention):
    """A call of attention, with the numbers of elements of what it makes."""

    @property
    def heads(self) -> int:
        """Of the whole batch."""
        return prod(self.query.shape[:-2])

    @property
    def rows(self) -> int:
        return self.heads * self.query.size(-2)

    @property
    def scores(self) -> int:
        return self.rows * self.key.size(-2)

    @property
    def outputs(self) -> int:
        return self.rows * self.value.size(-1)

    def with_all_heads(self, tensor: Tensor) -> int:
        """Its elements, once the heads that grouped queries share have been repeated."""
        return self.heads * tensor.size(-2) * tensor.size(-1)

    @property
    def is_grouped(self) -> bool:
        return self.with_all_heads(self.key) != self.key.numel()

    @property
    def converted_mask(self) -> int:
        """A mask of bools becomes one of the query's dtype."""
        mask = self.attn_mask
        return mask.numel() if mask is not None and mask.dtype is torch.bool else 0


def attention(gpu: GpuMemory, *args: Any, **kwargs: Any) -> FusedMemory | None:
    call = _Sizes(*args, **kwargs)
    kernel = choose_kernel(call, AttentionSettings.current(gpu.card), gpu.card)
    if kernel is None or any(tensor.dim() < 2 for tensor in call.operands):
        return None
    # cuDNN's kernel cannot run on the null driver. It is taken to keep what the flash kernel keeps.
    return {AttentionKernel.MATH: _math, AttentionKernel.EFFICIENT: _efficient}.get(kernel, _flash)(gpu, call)


def _flash(gpu: GpuMemory, call: _Sizes) -> FusedMemory:
    query = call.query
    mask = gpu.allocate(call.converted_mask * query.element_size())
    result, sums = gpu.allocate(call.outputs * query.element_size()), gpu.allocate(call.rows * FLOAT_BYTES)
    rows = call.heads * round_up(query.size(-2), 128)
    temporaries = [rows * FLOAT_BYTES, rows * round_up(query.size(-1), 32) * FLOAT_BYTES]
    if call.is_grouped:
        temporaries += [call.with_all_heads(call.key) * query.element_size()] * 2
    backward = partial(gpu.allocate_each, [tensor.nbytes for tensor in call.operands], temporaries)
    return FusedMemory(result, [mask, result, sums], call.operands, backward)


def _efficient(gpu: GpuMemory, call: _Sizes) -> FusedMemory:
    query = call.query
    mask = gpu.allocate(call.converted_mask * query.element_size())
    rows, width = call.heads * round_up(query.size(-2), 32), query.size(-1)
    result, sums = gpu.allocate(call.outputs * query.element_size()), gpu.allocate(rows * FLOAT_BYTES)
    sizes = [tensor.nbytes for tensor in call.operands]
    if call.attn_mask is not None and call.attn_mask.requires_grad:
        sizes.append(call.scores * query.element_size())
    # Partial gradients of the query, and for wide heads in 16 bits those of the key and the value too.
    workspace = call.heads * round_up(query.size(-2), 64) * round_up(width, 64) * FLOAT_BYTES
    if width > 128 and query.element_size() < FLOAT_BYTES:
        workspace += (call.key.numel() + call.value.numel()) * FLOAT_BYTES
    backward = partial(gpu.allocate_each, sizes, [rows * FLOAT_BYTES, workspace + workspace // 1024])
    saved_inputs = (
        call.operands if call.attn_mask is None or mask.requested else [*call.operands, call.attn_mask]
    )
    return FusedMemory(result, [mask, result, sums], saved_inputs, backward)


def _math(gpu: GpuMemory, call: _Sizes) -> FusedMemory:
    """It works in float32 at least, on copies of its operands, and holds every score."""
    new, size = gpu.allocate, max(call.query.element_size(), FLOAT_BYTES)
    is_narrow = call.query.element_size() < size
    mask = new(call.converted_mask * call.query.element_size())
    widened = [new(tensor.numel() * size) for tensor in call.operands if is_narrow]
    sizes = [call.with_all_heads(tensor) * size for tensor in call.operands]
    scaled_query = new(sizes[0])
    if call.is_causal:
        mask = new(call.scores // call.heads * size)
    key = new(sizes[1])
    if call.is_grouped:  # Repeating the heads makes the key and the value contiguous, so it copies no more.
        saved = [new(sizes[2]), new(sizes[1]), new(sizes[0])]
        widened.append(key)
    else:
        saved = [new(sizes[0]), new(sizes[1])]
    scores = new(call.scores * size)
    del key
    saved += gpu.allocate_each([call.scores * size], [call.scores])
    del scores
    if call.dropout_p:
        saved += [new(call.scores), new(call.scores * size)]
    weights = new(is_narrow * call.scores * call.query.element_size())
    if not call.is_grouped:
        saved.append(new(sizes[2]))
    result = new(call.outputs * size)
    if is_narrow:
        result = new(call.outputs * call.query.element_size())
    del mask, widened, scaled_query, weights
    gradients = [tensor.nbytes for tensor in call.operands]
    # Backward peaks at three more sets of scores, or at two if it has freed dropout's set by then.
    temporaries = [call.scores * size] * (2 if call.dropout_p else 3)
    backward = partial(gpu.allocate_each, gradients, temporaries)
    return FusedMemory(result, saved, backward=backward, unsaved_inputs=call.operands)
