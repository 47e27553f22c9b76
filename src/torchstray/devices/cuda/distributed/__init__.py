"""Real process groups between simulated GPUs: gloo does the work, and NCCL's rules are checked on top."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch.distributed

from torchstray.compat import fsdp
from torchstray.compat.late_patching import PatchesFor
from torchstray.compat.patching import Patch
from torchstray.devices.backend import Function
from torchstray.devices.cuda.distributed import batch_norm, collectives, groups, loopback
from torchstray.devices.machine import Machine
from torchstray.devices.replacing import around, replace_functions, returns


def patches() -> Iterator[Patch]:
    if torch.distributed.is_available():
        for area in (groups, loopback, collectives, batch_norm):
            yield from area.patches()


def _sharded_randomness(module: ModuleType) -> Iterator[Patch]:
    reason = "The simulated generator has no Philox offset, so each rank draws its shard as on the CPU."
    yield from replace_functions(
        (module,), {fsdp.TRACKS_RANDOM_STATE: returns(False)}, reason, backend="cuda"
    )


def _sharded_shapes(module: ModuleType) -> Iterator[Patch]:
    yield around(module, fsdp.FAKE_OPERAND.name, _fake_on_cpu, fsdp.FAKE_OPERAND.reason, backend="cuda")


def _fake_on_cpu(machine: Machine, original: Function, spec: Any) -> torch.Tensor:
    meta = spec.tensor_meta
    return torch.empty_strided(meta.shape, meta.stride, dtype=meta.dtype, device="cpu")


LATE_PATCHES: dict[str, PatchesFor] = {
    **dict.fromkeys(fsdp.RANDOM_MODULES, _sharded_randomness),
    fsdp.FAKE_OPERAND.module: _sharded_shapes,
}
