"""The settings and private operators of `scaled_dot_product_attention`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

EFFICIENT_KERNEL_GROUPS_QUERIES = torch.__version__ >= "2.14"
"""Whether the memory-efficient kernel takes fewer key heads than query heads."""

CPU_FUSED_NODE = "ScaledDotProductFlashAttentionForCpuBackward0"

is_math_enabled = torch._C._get_math_sdp_enabled
"""`torch.backends.cuda.math_sdp_enabled`, quick enough to ask before each call."""

is_transformed = torch._C._functorch.is_functorch_wrapped_tensor
"""Whether a tensor is inside `vmap` or `grad`, where its shape is not the one that the kernel gets."""


def kernel_priorities() -> list[SDPBackend]:
    """The order in which kernels are tried, which `sdpa_kernel(set_priority=True)` changes."""
    return [SDPBackend(number) for number in torch._C._get_sdp_priority_order()]


def differentiable_gradients(node: Any, gradient: Tensor) -> list[Tensor]:
    """The results of a running node of the CPU's fused kernel, by the math kernel, which autograd follows."""
    saved = node._saved_query, node._saved_key, node._saved_value
    # Each is a tensor of its own, also where the query is the key.
    operands = [
        tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()
        for tensor in saved
    ]
    output, _ = torch.ops.aten._scaled_dot_product_attention_math(
        *operands,
        node._saved_attn_mask,
        is_causal=node._saved_is_causal,
        scale=node._saved_scale,
        enable_gqa=saved[0].size(1) != saved[1].size(1),
    )
    return list(torch.autograd.grad(output, operands, gradient, create_graph=True))
