"""The layouts, dtypes and reductions that NCCL refuses and gloo takes. conformance/refusals records them."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchstray.compat import c10d
from torchstray.devices.cuda.distributed.gloo import reduction_of
from torchstray.devices.placement import tensors_in

_CONTIGUOUS_ARGUMENTS = {
    **dict.fromkeys(("allreduce", "broadcast", "reduce", "reduce_scatter"), (0,)),
    **dict.fromkeys(("allgather", "gather"), (1,)),
    **dict.fromkeys((*c10d.GATHERS_INTO_ONE, "alltoall", "alltoall_base", "all_to_all_single"), (0, 1)),
}
"""By method of `ProcessGroup`: the positions of the arguments that it sends or fills without a copy."""
_FORMATS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
_EXCHANGES = ("gather", "alltoall", "alltoall_base", "all_to_all_single")
_BITWISE = ("BAND", "BOR", "BXOR")


def refusals(name: str, args: Sequence[Any]) -> Iterator[tuple[Exception, Tensor]]:
    """NCCL's errors for `ProcessGroup.<name>(*args)`, each with the tensor that it is about."""
    positions = _CONTIGUOUS_ARGUMENTS.get(name, ())
    reductions = [reduction_of(each) for each in args]
    for tensor in tensors_in([args[position] for position in positions if position < len(args)]):
        if tensor.is_sparse and name == "allreduce":
            advice = "Please use dense tensors instead."
            yield RuntimeError(f"NCCL does not support all_reduce with sparse tensors. {advice}"), tensor
        elif tensor.is_sparse:
            yield ValueError("Tensors must be CUDA and dense"), tensor
        elif not any(tensor.is_contiguous(memory_format=each) for each in _FORMATS):
            yield ValueError("Tensors must be contiguous"), tensor
        if tensor.dtype is torch.int16 and name in _EXCHANGES:
            yield RuntimeError("Unconvertible NCCL type Short"), tensor
        elif tensor.dtype is torch.int16 and name != "reduce_scatter":
            yield TypeError("Input tensor data type is not supported for NCCL process group: Short"), tensor
        if tensor.dtype is torch.bool and dist.ReduceOp.AVG in reductions:
            yield TypeError("Cannot use ReduceOp.AVG with boolean inputs"), tensor
        for reduction in (each for each in _BITWISE if getattr(dist.ReduceOp, each) in reductions):
            yield ValueError(f"Cannot use ReduceOp.{reduction} with NCCL"), tensor
