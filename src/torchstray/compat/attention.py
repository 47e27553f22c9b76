"""The settings and private operators of `scaled_dot_product_attention`."""

import torch
from torch.nn.attention import SDPBackend

EFFICIENT_KERNEL_GROUPS_QUERIES = torch.__version__ >= "2.14"
"""Whether the memory-efficient kernel takes fewer key heads than query heads."""


def kernel_priorities() -> list[SDPBackend]:
    """The order in which kernels are tried, which `sdpa_kernel(set_priority=True)` changes."""
    return [SDPBackend(number) for number in torch._C._get_sdp_priority_order()]
