"""What NCCL demands of a collective: its tensors are on a GPU, and no other rank's are on the same one."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary
from zlib import crc32

import torch
import torch.distributed as dist
from torch import Tensor

from torchstray.compat import c10d
from torchstray.compat.function_modes import is_on, switched_off
from torchstray.compat.patching import Patch
from torchstray.devices.backend import Function
from torchstray.devices.cuda.distributed import arguments, gloo
from torchstray.devices.cuda.distributed.groups import uses_nccl
from torchstray.devices.events import Cause, CollectiveMismatch, Operand, RefusedCall
from torchstray.devices.machine import Machine
from torchstray.devices.placement import tensors_in
from torchstray.devices.replacing import around, around_internal
from torchstray.state import tags
from torchstray.state.tags import CPU

_REASON = "No mode sees the methods of a process group."
_NOT_BOUND = "Attempt to perform collective on tensor not on device passed to init_process_group"
_DUPLICATE = (
    "NCCL error: invalid usage (run with NCCL_DEBUG=WARN for details)\n"
    "ncclInvalidUsage: This usually reflects invalid usage of NCCL library.\n"
    "Last error:\n"
    "Duplicate GPU detected : rank {} and rank {} both on CUDA device {}"
)


@dataclass
class _Communicator:
    """What NCCL learns in a group's first collective."""

    gpus: list[int]
    """The identity of each rank's GPU."""
    own: torch.device
    excused: set[torch.device] = field(default_factory=set)
    """The GPUs on which the simulation carried on after a refusal."""


class _Communicators(WeakKeyDictionary[dist.ProcessGroup, _Communicator]):
    pass


def patches() -> Iterator[Patch]:
    for name in (*c10d.COLLECTIVES, *c10d.POINT_TO_POINT):
        if hasattr(dist.ProcessGroup, name):
            yield around(dist.ProcessGroup, name, partial(_communicate, name), _REASON, backend="cuda")
    for collective in c10d.DDP_COLLECTIVES:
        yield around_internal(collective, partial(_communicate, "DistributedDataParallel"), backend="cuda")
    yield around_internal(c10d.HAS_TORCH_FUNCTION, _has_torch_function, backend="cuda")


def _has_torch_function(machine: Machine, original: Function, values: Any) -> bool:
    return torch.overrides.has_torch_function(values)


def _communicate(
    name: str, machine: Machine, original: Function, group: dist.ProcessGroup, /, *args: Any, **kwargs: Any
) -> Any:
    if not uses_nccl(group):
        return original(group, *args, **kwargs)
    if is_on():
        _check(machine, name, group, tensors_in((*args, *kwargs.values())))
        _check_arguments(machine, name, args)
        machine.operations += 1
    with switched_off():
        work = gloo.serve(name, partial(original, group, **kwargs), group, args)
    if machine.thread.backward_device is not None and name in c10d.COLLECTIVES and work is not None:
        # A DDP hook chains callbacks to it, which would run on gloo's thread, outside the backward pass.
        work.wait()
    return work


def _check(machine: Machine, name: str, group: dist.ProcessGroup, tensors: Sequence[Tensor]) -> None:
    operands = tuple(Operand(tensor, machine.locate(tensor)) for tensor in tensors)
    on_host = tuple(operand for operand in operands if operand.device is CPU)
    on_gpus = tuple(operand for operand in operands if machine.is_accelerator(operand.device))
    if not on_gpus and (not on_host or "cpu" in c10d.backends_of(group)):
        return
    known = machine.part(_Communicators).get(group)
    own = machine.resolve(group.bound_device_id or (known.own if known else _expected_gpu(machine)))
    refusal = partial(CollectiveMismatch, operation=name, operands=operands, device=own, rank=dist.get_rank())
    device = on_gpus[0].device if on_gpus else own
    if on_host:
        error = (
            ValueError("Tensors must be CUDA and dense")
            if on_gpus
            else RuntimeError("No backend type associated with device type cpu")
        )
        machine.refuse(refusal(error=error, misplaced=on_host))
    if on_gpus and tags.tag_of(on_gpus[0].tensor) is None:
        device = own  # Autograd made it, so its device is only presumed.
    if group.bound_device_id and device is not own:
        machine.refuse(refusal(error=dist.DistBackendError(_NOT_BOUND), misplaced=on_gpus[:1]))
        device = own
    if known is None and name not in c10d.POINT_TO_POINT:
        known = machine.part(_Communicators)[group] = _connect(group, device)
    if known and (rival := _rival_for(known, group, device)) is not None:
        error = dist.DistBackendError(_DUPLICATE.format(group.rank(), rival, device.index))
        misplaced = on_gpus[:1] or (Operand(tensors[0], device),)
        machine.refuse(refusal(error=error, misplaced=misplaced, rival=dist.get_global_rank(group, rival)))
        known.excused.add(device)


def _check_arguments(machine: Machine, name: str, args: Sequence[Any]) -> None:
    with switched_off():
        for error, tensor in islice(arguments.refusals(name, args), 1):
            if machine.is_accelerator(device := machine.locate(tensor)):
                machine.refuse_call(RefusedCall(error, Cause.COLLECTIVE, name, [tensor], device))


def _expected_gpu(machine: Machine) -> torch.device:
    """Where a rank that has not said so most likely keeps its tensors."""
    rank = dist.get_node_local_rank(fallback_rank=dist.get_rank())
    return machine.devices[machine.thread.index or rank % max(machine.visible_count, 1)]


def _connect(group: dist.ProcessGroup, device: torch.device) -> _Communicator:
    """Waits for the other ranks, as NCCL's first collective does."""
    if c10d.is_fake(group):
        # No other rank is running. The first is taken to be on the first GPU, and the rest on their own.
        ranks = dist.get_process_group_ranks(group)
        return _Communicator([crc32(b"0/0") if rank == 0 else -1 for rank in ranks], device)
    with switched_off():
        identities = [torch.tensor([0], device=CPU) for _ in range(group.size())]
        group.allgather([identities], [torch.tensor([_identity(device)], device=CPU)]).wait()
        return _Communicator([int(identity) for identity in identities], device)


def _rival_for(communicator: _Communicator, group: dist.ProcessGroup, device: torch.device) -> int | None:
    identity = _identity(device)
    rivals = (rank for rank, gpu in enumerate(communicator.gpus) if gpu == identity and rank != group.rank())
    return None if device in communicator.excused else next(rivals, None)


def _identity(device: torch.device) -> int:
    """A launcher may show each rank one GPU as its cuda:0, or play several nodes on one machine."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(" ", "").split(",")
    name = visible[device.index] if device.index < len(visible) else ""
    node = os.environ.get("GROUP_RANK") or os.environ.get("NODE_RANK") or 0
    return crc32(f"{node}/{name or device.index}".encode())
