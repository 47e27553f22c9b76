"""The operators of SyncBatchNorm, which have kernels only for GPUs.

They are written with ordinary operations, so a misplaced operand is refused like any other.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from torchstray.compat.patching import Patch
from torchstray.devices.backend import Function
from torchstray.devices.machine import Machine
from torchstray.devices.replacing import replace_functions


def patches() -> Iterator[Patch]:
    operators: dict[str, Function] = {
        "batch_norm_stats": _stats,
        "batch_norm_gather_stats_with_counts": _gather_stats,
        "batch_norm_elemt": _normalise,
        "batch_norm_backward_reduce": _reduce_gradient,
        "batch_norm_backward_elemt": _input_gradient,
    }
    yield from replace_functions((torch,), operators, "The CPU has no kernel for it.", backend="cuda")


def _stats(machine: Machine, input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_precise(input), _all_but_channels(input), correction=0)
    return mean, (variance + eps).rsqrt()


def _gather_stats(
    machine: Machine,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    """`mean` and `invstd` have a row for each rank."""
    total = _precise(counts).sum()
    shares = counts[:, None] / total
    overall = (shares * mean).sum(0)
    variance = (shares * (invstd**-2 - eps + (mean - overall) ** 2)).sum(0)
    for running, latest in ((running_mean, overall), (running_var, variance * total / (total - 1))):
        if running is not None:
            # The kernel writes without autograd's knowledge.
            running.data.lerp_(latest.to(running.dtype), momentum)
    return overall, (variance + eps).rsqrt()


def _normalise(
    machine: Machine,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    invstd: Tensor,
    eps: float,
) -> Tensor:
    output = (input - _spread(mean, input)) * _spread(invstd if weight is None else invstd * weight, input)
    return (output if bias is None else output + _spread(bias, input)).to(input.dtype)


def _reduce_gradient(
    machine: Machine,
    grad_out: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    input_g: bool,
    weight_g: bool,
    bias_g: bool,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    gradient, dims = _precise(grad_out), _all_but_channels(input)
    total, centred = gradient.sum(dims), (gradient * (input - _spread(mean, input))).sum(dims)
    dtype = (mean if weight is None else weight).dtype
    weight_gradient = (centred * invstd).to(dtype) if weight_g else None
    return total, centred, weight_gradient, total.to(dtype, copy=True) if bias_g else None


def _input_gradient(
    machine: Machine,
    grad_out: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    count: Tensor,
) -> Tensor:
    total = count.sum()
    along_input = (input - _spread(mean, input)) * _spread(invstd**2 * sum_dy_xmu / total, input)
    gradient = grad_out - _spread(sum_dy / total, input) - along_input
    return (gradient * _spread(invstd if weight is None else invstd * weight, input)).to(input.dtype)


def _precise(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _all_but_channels(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def _spread(per_channel: Tensor, input: Tensor) -> Tensor:
    return per_channel.reshape(-1, *[1] * (input.dim() - 2))
