"""Every process group is torch's fake one, and answers as the one that was asked for."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from torchstray.compat import c10d
from torchstray.compat.patching import Patch
from torchstray.devices.backend import Function
from torchstray.devices.errors import NotSimulatedError
from torchstray.devices.machine import Machine
from torchstray.devices.replacing import around, around_internal

_ALL_RANKS = "`torchstray run` starts every rank."
_ONLY_RANK = (
    "Only rank {} of {} ran, and the others were taken to hold the same values. To check what differs "
    "between ranks, such as the GPU that each one picks, use `torchstray run --gpus 2`."
)


def patches() -> Iterator[Patch]:
    yield around_internal(c10d.NEW_GROUP, _new_group)
    yield around_internal(c10d.RENDEZVOUS_STORE, lambda *args, **kwargs: c10d.store_in_memory())
    store = dist.TCPStore  # type: ignore[attr-defined]
    yield around(store, "__init__", _open_store, "It would wait for the other ranks.")
    for name in ("broadcast_object_list", "recv_object_list"):
        for module in (dist, dist.distributed_c10d):
            yield around(module, name, _objects_from, "An object of another rank cannot be made up.")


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


def _objects_from(machine: Machine, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """The list stays as it is, unless it holds only the places for what another rank would send."""
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    if (source := given.get("group_src")) is None:
        is_own = (given.get("src") or 0) == dist.get_rank()
    else:
        is_own = source == dist.get_rank(given.get("group"))
    if is_own and original.__name__ == "broadcast_object_list":
        return original(*args, **kwargs)
    if all(each is None for each in given["object_list"]):
        raise NotSimulatedError.for_lack_of("an object from another rank in a dry run", _ALL_RANKS)
    return None


def _open_store(machine: Machine, original: Function, store: object, /, *args: Any, **kwargs: Any) -> None:
    original(store, "127.0.0.1", 0, is_master=True, wait_for_workers=False)
