"""Every process group is torch's fake one, and answers as the one that was asked for."""

import inspect
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch.distributed as dist

from torchstray.compat import c10d
from torchstray.compat.late_patching import PatchesFor
from torchstray.compat.patching import Patch
from torchstray.devices.backend import Function
from torchstray.devices.machine import Machine
from torchstray.devices.replacing import around, around_internal

_ONLY_RANK = (
    "Only rank {} of {} ran, and the others were taken to hold the same values. To check what differs "
    "between ranks, such as the GPU that each one picks, use `torchstray run --gpus 2`."
)


def patches() -> Iterator[Patch]:
    yield around_internal(c10d.NEW_GROUP, _new_group)
    yield around_internal(c10d.RENDEZVOUS_STORE, lambda *args, **kwargs: c10d.store_in_memory())
    store = dist.TCPStore  # type: ignore[attr-defined]
    yield around(store, "__init__", _open_store, "It would wait for the other ranks.")


def _new_group(machine: Machine, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    arguments = inspect.signature(original).bind(*args, **kwargs).arguments
    name = arguments["backend"]
    config = str(dist.BackendConfig(name))
    group, store = original(**arguments | {"backend": c10d.fake_backend(), "backend_options": None})
    if isinstance(group, dist.ProcessGroup):
        c10d.rename_backend(group, name, config)
        if group.size() > 1 and not dist.is_initialized():
            machine.add_caveat(_ONLY_RANK.format(group.rank(), group.size()))
    return group, store


def _open_store(machine: Machine, original: Function, store: object, /, *args: Any, **kwargs: Any) -> None:
    original(store, "127.0.0.1", 0, is_master=True, wait_for_workers=False)


def _alone(machine: Machine, original: Function, /, *args: Any, **kwargs: Any) -> None:
    original(**inspect.signature(original).bind(*args, **kwargs).arguments | {"use_dist": False})


def _accept_plan(machine: Machine, original: Function, plans: Any, metadata: Any) -> Any:
    """Torch answers with a list of errors, or in older versions with whether there are none."""
    return [] if inspect.signature(original).return_annotation is not bool else True


def _checkpoints(module: ModuleType) -> Iterator[Patch]:
    yield around_internal(c10d.CHECKPOINT_RANKS, _alone)


def _checkpoint_plans(module: ModuleType) -> Iterator[Patch]:
    yield around_internal(c10d.CHECKPOINT_COVERAGE, _accept_plan)


LATE_PATCHES: dict[str, PatchesFor] = {
    c10d.CHECKPOINT_RANKS.module: _checkpoints,
    c10d.CHECKPOINT_COVERAGE.module: _checkpoint_plans,
}
