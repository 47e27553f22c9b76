"""Which kernel CUDA chooses for `scaled_dot_product_attention`. It reads shapes and dtypes, never values."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import Self

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from torchstray.compat.attention import EFFICIENT_KERNEL_GROUPS_QUERIES, kernel_priorities
from torchstray.devices.cards import GpuSpec

_16_BIT = (torch.float16, torch.bfloat16)


class AttentionKernel(StrEnum):
    FLASH = "flash"
    EFFICIENT = "efficient"
    MATH = "math"
    CUDNN = "cuDNN"


_KERNELS = {
    SDPBackend.FLASH_ATTENTION: AttentionKernel.FLASH,
    SDPBackend.EFFICIENT_ATTENTION: AttentionKernel.EFFICIENT,
    SDPBackend.MATH: AttentionKernel.MATH,
    SDPBackend.CUDNN_ATTENTION: AttentionKernel.CUDNN,
}


@dataclass(frozen=True)
class Attention:
    """The arguments of one call on dense tensors, after autocast: `Attention(*args, **kwargs)`."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    @property
    def operands(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.query, self.key, self.value

    @property
    def needs_gradient(self) -> bool:
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self.operands)


@dataclass(frozen=True)
class AttentionSettings:
    kernels: tuple[AttentionKernel, ...]
    """Those that are switched on, in the order in which they are tried."""
    is_deterministic: bool = False

    @classmethod
    def current(cls, card: GpuSpec) -> Self:
        """What `sdpa_kernel` and `torch.backends.cuda` have set."""
        switches: dict[AttentionKernel, Callable[[], bool]] = {
            AttentionKernel.FLASH: torch.backends.cuda.flash_sdp_enabled,
            AttentionKernel.EFFICIENT: torch.backends.cuda.mem_efficient_sdp_enabled,
            AttentionKernel.MATH: torch.backends.cuda.math_sdp_enabled,
            AttentionKernel.CUDNN: torch.backends.cuda.cudnn_sdp_enabled,
        }
        order = [_KERNELS[backend] for backend in kernel_priorities() if backend in _KERNELS]
        if card.major == 9 and order == list(AttentionKernel):
            order.insert(0, order.pop())
        return cls(
            tuple(kernel for kernel in order if switches[kernel]()),
            torch.are_deterministic_algorithms_enabled()
            and not torch.is_deterministic_algorithms_warn_only_enabled(),
        )


def choose_kernel(call: Attention, settings: AttentionSettings, card: GpuSpec) -> AttentionKernel | None:
    """The kernel that runs, or None if CUDA raises "No available kernel".

    >>> choose_kernel(Attention(q, k, v, is_causal=True), AttentionSettings.current(card), card)
    """
    return next((kernel for kernel in settings.kernels if not obstacle(kernel, call, settings, card)), None)


def obstacle(kernel: AttentionKernel, call: Attention, settings: AttentionSettings, card: GpuSpec) -> str:
    """Why the kernel cannot take the call, as in "takes no mask". Empty if it can."""
    if kernel is AttentionKernel.MATH:
        return ""
    if any(tensor.dim() != 4 for tensor in call.operands):
        return "needs a query, key and value of 4 dimensions"
    if kernel is AttentionKernel.CUDNN and settings.is_deterministic:
        return "is not deterministic"
    return next(_LIMITS[kernel](call, card), "")


def _flash_limits(call: Attention, card: GpuSpec) -> Iterator[str]:
    head_size = call.query.size(-1)
    yield from _needs_16_bits_on_ampere(call, card)
    if call.attn_mask is not None:
        yield "takes no mask"
    if head_size > 256 or any(tensor.size(-1) != head_size for tensor in call.operands):
        yield "needs one head size of at most 256"
    is_too_wide = head_size > 192 and (head_size <= 224 or call.dropout_p > 0)
    if is_too_wide and call.needs_gradient and card.major == 8 and card.minor >= 6:
        yield f"cannot train with head size {head_size} on the {card.name}"
    if call.is_causal and call.query.size(-2) != call.key.size(-2):
        yield "takes `is_causal` only if the query and the key have one length"
    yield from _shape_limits(call, groups_queries=True)


def _efficient_limits(call: Attention, card: GpuSpec) -> Iterator[str]:
    query = call.query
    if card.major < 5:
        yield f"does not run on the {card.name}"
    if query.dtype not in (torch.float32, torch.float16, *([torch.bfloat16] if card.major >= 8 else [])):
        yield f"does not take {query.dtype} on the {card.name}"
    has_tensor_cores = card.major >= 8 or (card.major == 7 and query.dtype in _16_BIT)
    alignment = max(16 // query.element_size(), 1) if has_tensor_cores else 1
    if any(tensor.size(-1) % alignment or not tensor.size(-1) for tensor in call.operands):
        yield f"needs a head size that is a multiple of {alignment}"
    if card.major >= 8 and any(tensor.storage_offset() % alignment for tensor in call.operands):
        yield "needs tensors that start on a multiple of 16 bytes"
    if any(tensor.stride(-1) != 1 for tensor in call.operands):
        yield "needs a stride of 1 in the last dimension"
    yield from _shape_limits(call, groups_queries=EFFICIENT_KERNEL_GROUPS_QUERIES)


def _cudnn_limits(call: Attention, card: GpuSpec) -> Iterator[str]:
    sizes = call.query.size(-1), call.value.size(-1)
    yield from _needs_16_bits_on_ampere(call, card)
    if (mask := call.attn_mask) is not None and (mask.requires_grad or mask.dim() not in (2, 4)):
        yield "needs a mask of 2 or 4 dimensions with no gradient"
    if call.dropout_p * 16 % 1:
        yield "needs a dropout that is a multiple of 1/16"
    widest = 256 if card.major == 9 else 128
    if max(sizes) > widest or any(size % 8 for size in sizes):
        yield f"needs a head size that is a multiple of 8, up to {widest}"
    if call.needs_gradient and max(sizes) > 128 and sizes not in ((192, 128), (256, 256)):
        yield f"cannot train with head size {max(sizes)}"
    if call.key.size(-2) == 1 or (call.dropout_p and call.query.size(-2) == 1):
        yield "does not take a sequence of length 1"
    yield from _shape_limits(call, groups_queries=True)


def _needs_16_bits_on_ampere(call: Attention, card: GpuSpec) -> Iterator[str]:
    if card.major < 8:
        yield f"does not run on the {card.name}"
    if call.query.dtype not in _16_BIT:
        yield f"takes only float16 and bfloat16, and gets {call.query.dtype}"


def _shape_limits(call: Attention, *, groups_queries: bool) -> Iterator[str]:
    """What all three fused kernels demand."""
    query_heads, key_heads, value_heads = (tensor.size(1) for tensor in call.operands)
    is_grouped = key_heads == 1 or (call.enable_gqa and key_heads > 0 and query_heads % key_heads == 0)
    if len({tensor.size(0) for tensor in call.operands}) > 1:
        yield "needs one batch size in the query, key and value"
    if key_heads != value_heads or not (query_heads == key_heads or (groups_queries and is_grouped)):
        yield "needs as many heads in the key and value as in the query"
    if not (call.query.size(-2) and call.key.size(-2)):
        yield "does not take an empty sequence"
    if call.query.size(-1) > 1 and any(tensor.stride(-1) != 1 for tensor in call.operands):
        yield "needs a stride of 1 in the last dimension"
    if call.attn_mask is not None and call.attn_mask.dim() and call.attn_mask.stride(-1) != 1:
        yield "needs a mask with a stride of 1 in the last dimension"


_LIMITS = {
    AttentionKernel.FLASH: _flash_limits,
    AttentionKernel.EFFICIENT: _efficient_limits,
    AttentionKernel.CUDNN: _cudnn_limits,
}
