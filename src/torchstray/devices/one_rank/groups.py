"""Every process group is torch's fake one, and answers as the one that was asked for."""

import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch.distributed as dist

from torchstray.compat import c10d
from torchstray.compat.patching import Patch
from torchstray.devices.backend import Function
from torchstray.devices.machine import Machine
from torchstray.devices.one_rank.role import Role
from torchstray.devices.replacing import around, around_internal


def patches(role: Role) -> Iterator[Patch]:
    yield around_internal(c10d.NEW_GROUP, partial(_new_group, role))
    yield around_internal(c10d.RENDEZVOUS_STORE, lambda *args, **kwargs: c10d.store_in_memory())
    store = dist.TCPStore  # type: ignore[attr-defined]
    yield around(store, "__init__", _open_store, "It would wait for the other ranks.")


def _new_group(role: Role, machine: Machine, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    arguments = inspect.signature(original).bind(*args, **kwargs).arguments
    name = arguments["backend"]
    config = str(dist.BackendConfig(name))
    group, store = original(**arguments | {"backend": c10d.fake_backend(), "backend_options": None})
    if isinstance(group, dist.ProcessGroup):
        c10d.rename_backend(group, name, config)
        if group.size() > 1:
            role.on_other_ranks()
    return group, store


def _open_store(machine: Machine, original: Function, store: object, /, *args: Any, **kwargs: Any) -> None:
    original(store, "127.0.0.1", 0, is_master=True, wait_for_workers=False)
