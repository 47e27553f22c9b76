"""A group that asks for NCCL is made with gloo, and answers as the one that was asked for."""

import inspect
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from torchstray.compat import c10d
from torchstray.compat.patching import Patch, patched
from torchstray.devices.backend import Function
from torchstray.devices.cuda.distributed.loopback import gloo_on_loopback
from torchstray.devices.machine import Machine
from torchstray.devices.replacing import (
    around,
    around_internal,
    replace_functions,
    returns,
    simulated_function,
)
from torchstray.state.tags import CPU

_VERSION = (2, 27, 5)
_SERVED_BY_GLOO = "NCCL's collectives ran on gloo, over the loopback interface."


def patches() -> Iterator[Patch]:
    yield from replace_functions(
        (dist,), {"is_nccl_available": returns(True)}, "gloo stands in for it.", backend="cuda"
    )
    yield from replace_functions(
        (torch.cuda.nccl,), {"version": returns(_VERSION)}, "A CPU build has none.", backend="cuda"
    )
    yield around_internal(c10d.NEW_GROUP, _new_group, backend="cuda")
    yield around_internal(c10d.SPLIT_SOURCE, returns(None), backend="cuda")
    for module in (dist, dist.distributed_c10d, dist.device_mesh):
        yield around(module, "split_group", _split_group, "gloo cannot split a group.", backend="cuda")
    timeout, types = c10d.NCCL_TIMEOUT, c10d.DEVICE_TYPES
    yield Patch(timeout.owner, timeout.name, timeout.value or dist.default_pg_timeout, timeout.reason)
    yield Patch(
        types.owner,
        types.name,
        property(simulated_function(types.value.__get__, _device_types)),
        types.reason,
    )
    yield around(dist.ProcessGroup, "barrier", _barrier, "It makes a tensor on a real GPU.", backend="cuda")
    yield around_internal(c10d.NEW_REDUCER, _new_reducer, backend="cuda")


def uses_nccl(group: object) -> bool:
    return c10d.backends_of(group).get("cuda") == "nccl"


def _new_group(machine: Machine, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    arguments = inspect.signature(original).bind(*args, **kwargs).arguments
    name = arguments["backend"]
    config = dist.BackendConfig(name)
    with patched([gloo_on_loopback()]):
        if config.get_device_backend_map().get("cuda") != "nccl":
            return original(*args, **kwargs)
        group, store = original(**arguments | {"backend": "gloo", "backend_options": None})
    if isinstance(group, dist.ProcessGroup):
        c10d.rename_backend(group, name, str(config))
        machine.add_caveat(_SERVED_BY_GLOO)
    return group, store


def _split_group(machine: Machine, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    arguments = inspect.signature(original).bind(*args, **kwargs).arguments
    parent: Any = arguments.get("parent_pg") or dist.group.WORLD
    if not uses_nccl(parent) or not arguments.get("split_ranks"):
        return original(*args, **kwargs)
    groups = [
        dist.new_group(
            [dist.get_global_rank(parent, rank) for rank in ranks],
            arguments.get("timeout"),
            arguments.get("backend") or dist.get_backend(parent),
            use_local_synchronization=parent.size() < dist.get_world_size(),
            group_desc=arguments.get("group_desc"),
        )
        for ranks in arguments["split_ranks"]
    ]
    return next((group for group in groups if isinstance(group, dist.ProcessGroup)), None)


def _device_types(machine: Machine, original: Function, group: object) -> Any:
    return list(map(torch.device, c10d.backends_of(group))) if uses_nccl(group) else original(group)


def _barrier(machine: Machine, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    for options in (*args, *kwargs.values()):
        if isinstance(options, dist.BarrierOptions):
            options.device, options.device_ids = CPU, []
    return original(*args, **kwargs)


def _new_reducer(machine: Machine, original: Function, reducer: object, /, *args: Any, **kwargs: Any) -> None:
    """Keep the group until DistributedDataParallel's reducer is gone.

    A gloo group that is freed waits for its threads, which may need the GIL to let go of their last work.
    Python frees a group with the GIL released. A reducer does not, so it must not be the last owner.
    """
    original(reducer, *args, **kwargs)
    groups = [each for each in (*args, *kwargs.values()) if isinstance(each, dist.ProcessGroup)]
    weakref.finalize(reducer, groups.clear).atexit = False
