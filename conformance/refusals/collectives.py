"""Collectives of one rank, with arguments that NCCL may refuse."""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from torchstray.selfcheck.refusal_probes import Probe


def _like(tensor: Tensor) -> Tensor:
    return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)


_COLLECTIVES: dict[str, Callable[[Tensor], object]] = {
    "all_reduce": lambda x: dist.all_reduce(x),
    "broadcast": lambda x: dist.broadcast(x, 0),
    "reduce": lambda x: dist.reduce(x, 0),
    "all_gather from": lambda x: dist.all_gather([_like(x)], x),
    "all_gather into": lambda x: dist.all_gather([x], _like(x)),
    "all_gather_into_tensor from": lambda x: dist.all_gather_into_tensor(_like(x), x),
    "all_gather_into_tensor into": lambda x: dist.all_gather_into_tensor(x, _like(x)),
    "reduce_scatter from": lambda x: dist.reduce_scatter(_like(x), [x]),
    "reduce_scatter into": lambda x: dist.reduce_scatter(x, [_like(x)]),
    "reduce_scatter_tensor from": lambda x: dist.reduce_scatter_tensor(_like(x), x),
    "reduce_scatter_tensor into": lambda x: dist.reduce_scatter_tensor(x, _like(x)),
    "all_to_all from": lambda x: dist.all_to_all([_like(x)], [x]),
    "all_to_all_single from": lambda x: dist.all_to_all_single(_like(x), x),
    "all_to_all_single into": lambda x: dist.all_to_all_single(x, _like(x)),
    "gather from": lambda x: dist.gather(x, [_like(x)], 0),
    "scatter into": lambda x: dist.scatter(x, [_like(x)], 0),
}
_TENSORS: dict[str, Callable[[Tensor], Tensor]] = {
    "a transpose": lambda x: x.transpose(2, 3),
    "a slice": lambda x: x[..., :2],
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "int16": lambda x: x.short(),
}
_OTHERS: dict[str, Callable[[Tensor], object]] = {
    "all_reduce of a sparse tensor": lambda x: dist.all_reduce(x.cpu().to_sparse().to(x.device)),
    "all_reduce by BAND": lambda x: dist.all_reduce(x.int(), dist.ReduceOp.BAND),
    "all_reduce by BOR": lambda x: dist.all_reduce(x.bool(), dist.ReduceOp.BOR),
    "reduce by BXOR": lambda x: dist.reduce(x.int(), 0, dist.ReduceOp.BXOR),
    "all_reduce of bool by AVG": lambda x: dist.all_reduce(x.bool(), dist.ReduceOp.AVG),
    "all_reduce of bool by SUM": lambda x: dist.all_reduce(x.bool()),
    "broadcast of float8": lambda x: dist.broadcast(x.to(torch.float8_e4m3fn), 0),
}


def _in_group(
    collective: Callable[[Tensor], object], prepare: Callable[[Tensor], Tensor], device: str
) -> None:
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        collective(prepare(torch.ones(2, 3, 4, 4, device=device)))
    finally:
        dist.destroy_process_group()


PROBES: dict[str, Probe] = {
    **{
        f"NCCL: {name} {what}": partial(_in_group, collective, prepare)
        for name, collective in _COLLECTIVES.items()
        for what, prepare in _TENSORS.items()
    },
    **{
        f"NCCL: {name}": partial(_in_group, collective, Tensor.detach) for name, collective in _OTHERS.items()
    },
}
