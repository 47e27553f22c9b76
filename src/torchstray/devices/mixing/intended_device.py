"""Which device a refused call was meant for. Operands elsewhere are blamed, and it carries on there."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import nn

from torchstray.devices.events import Operand
from torchstray.state.tags import CPU


def intended_device(operands: Sequence[Operand]) -> torch.device:
    """An accelerator. Of several: the rank's own, else that of a weight, since data goes to the weights."""
    is_rank = dist.is_available() and dist.is_initialized()
    own = dist.get_node_local_rank(fallback_rank=dist.get_rank()) if is_rank else None
    placed = [operand for operand in operands if operand.device != CPU]
    placed.sort(
        key=lambda each: (is_rank and each.device.index != own, type(each.tensor) is not nn.Parameter)
    )
    return placed[0].device if placed else CPU
