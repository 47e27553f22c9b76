"""The copies between GPUs that DataParallel makes. torch writes them in C++, which sees only the CPU."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import comm

from torchstray.compat import internals
from torchstray.compat.patching import Patch
from torchstray.devices.backend import Function
from torchstray.devices.events import Operand
from torchstray.devices.machine import DeviceLike, Machine
from torchstray.devices.replacing import replace_functions, returns


def patches() -> Iterator[Patch]:
    functions: dict[str, Function] = {
        "broadcast": _broadcast,
        "broadcast_coalesced": _broadcast_coalesced,
        "scatter": _scatter,
        "gather": _gather,
    }
    yield from replace_functions((comm,), functions, "They are written in C++.", backend="cuda")
    yield from replace_functions(
        (torch.cuda.nccl,),
        {"is_available": returns(False)},
        "Without NCCL, sums use plain copies.",
        backend="cuda",
    )
    streams = internals.SCATTER_STREAMS
    yield Patch(streams.owner, streams.name, None, streams.reason)


def _broadcast(
    machine: Machine, tensor: Tensor, devices: Sequence[DeviceLike] = (), *, out: Sequence[Tensor] = ()
) -> list[Tensor]:
    return [target.copy_(tensor) for target in out] or [tensor.to(device) for device in devices]


def _broadcast_coalesced(
    machine: Machine, tensors: Sequence[Tensor], devices: Sequence[DeviceLike], buffer_size: int = 0
) -> list[list[Tensor]]:
    first = machine.resolve(devices[0])
    for tensor in tensors:
        if (found := machine.locate(tensor)) is not first:
            error = RuntimeError(f"All tensors must be on devices[0]: {first.index}")
            machine.refuse_operand(error, "broadcast_coalesced", Operand(tensor, found), first)
    return [[tensor.to(device) for tensor in tensors] for device in devices]


def _scatter(
    machine: Machine,
    tensor: Tensor,
    devices: Sequence[DeviceLike] = (),
    chunk_sizes: Sequence[int] | None = None,
    dim: int = 0,
    streams: Any = None,
    *,
    out: Sequence[Tensor] = (),
) -> tuple[Tensor, ...]:
    sizes = [target.size(dim) for target in out] or chunk_sizes
    chunks = tensor.split(list(sizes), dim) if sizes else tensor.chunk(len(devices), dim)
    if out:
        return tuple(target.copy_(chunk) for target, chunk in zip(out, chunks, strict=True))
    return tuple(chunk.to(device) for chunk, device in zip(chunks, devices, strict=False))


def _gather(
    machine: Machine,
    tensors: Sequence[Tensor],
    dim: int = 0,
    destination: DeviceLike | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    if out is not None:
        return out.copy_(_gather(machine, tensors, dim, out.device))
    device = machine.current if destination is None else "cpu" if destination == -1 else destination
    return torch.cat([tensor.to(device) for tensor in tensors], dim)
