"""What NCCL does and gloo does not, written with what gloo does."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchstray.compat import c10d
from torchstray.devices.backend import Function
from torchstray.devices.errors import NotSimulatedError
from torchstray.state.tags import CPU

_FLAT = (*c10d.GATHERS_INTO_ONE, *c10d.SCATTERS_FROM_ONE)


def serve(name: str, method: Function, group: dist.ProcessGroup, args: tuple[Any, ...]) -> Any:
    """Give what `method(*args)` would if `group` were NCCL's."""
    if dist.ReduceOp.PREMUL_SUM in map(reduction_of, args):
        raise NotSimulatedError.for_lack_of("ReduceOp.PREMUL_SUM")
    if name in c10d.COLLECTIVES:
        args = tuple(map(_writable, args))
    match name, args:
        case "allreduce", ([tensor], options) if reduction_of(options) == dist.ReduceOp.AVG and not (
            tensor.is_floating_point()
        ):
            return _average_integers(method, group, tensor, options)
        case "broadcast", ([tensor], *options) if tensor.is_floating_point() and tensor.element_size() == 1:
            return method([tensor.detach().view(torch.uint8)], *options)
        case _, (Tensor() as output, Tensor() as source, *options) if name in _FLAT:
            return method(_flat(output), _flat(source), *options)
        case "allgather", ([[*outputs]], [source], *options):
            if len({output.numel() for output in outputs}) > 1:
                return _exchange(group, outputs, [source] * len(outputs))
            return method([[_shaped_like(output, source) for output in outputs]], [source], *options)
        case "alltoall", (outputs, sources, *_):
            return _exchange(group, outputs, sources)
        case "reduce", ([tensor], dist.ReduceOptions() as options) if options.rootRank != group.rank():
            # gloo leaves partial sums in the tensors of the other ranks.
            return method([tensor.detach().clone()], options)
    return method(*args)


def reduction_of(options: Any) -> Any:
    return options.reduceOp.op if hasattr(options, "reduceOp") else None


def _writable(value: Any) -> Any:
    """gloo writes from a thread of its own, which is outside the caller's `inference_mode`."""
    if isinstance(value, list):
        return list(map(_writable, value))
    if not isinstance(value, Tensor) or not value.is_inference() or value.layout is not torch.strided:
        return value
    with torch.inference_mode(False):
        alias = torch.empty(0, dtype=value.dtype, device=CPU)
        return alias.set_(value.untyped_storage(), value.storage_offset(), value.shape, value.stride())


def _average_integers(method: Function, group: dist.ProcessGroup, tensor: Tensor, options: Any) -> Any:
    options.reduceOp = dist.ReduceOp.SUM
    method([tensor], options).wait()
    return c10d.finished_work([tensor.div_(group.size(), rounding_mode="trunc")])


def _flat(tensor: Tensor) -> Tensor:
    """In the order of its memory, as NCCL reads it."""
    in_order = tensor.detach().permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    return in_order.view(-1) if in_order.is_contiguous() else tensor


def _shaped_like(output: Tensor, source: Tensor) -> Tensor:
    fits = output.shape != source.shape and output.numel() == source.numel()
    return output.detach().view_as(source) if fits else output


def _exchange(group: dist.ProcessGroup, outputs: Sequence[Tensor], sources: Sequence[Tensor]) -> Any:
    """Send `sources[rank]` to each rank, and receive `outputs[rank]` from it."""
    sent = torch.cat([source.detach().flatten() for source in sources])
    sizes = [output.numel() for output in outputs]
    received = sent.new_empty(sum(sizes))
    dist.all_to_all_single(received, sent, sizes, [source.numel() for source in sources], group)
    for output, part in zip(outputs, received.split(sizes), strict=True):
        output.detach().copy_(part.view_as(output))
    return c10d.finished_work(list(outputs))
