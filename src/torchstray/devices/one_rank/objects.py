"""Objects that one rank sends to others. They cannot be made up, but those of rank 0 can be played back."""

import inspect
import pickle
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist

from torchstray.compat.patching import Patch
from torchstray.devices.backend import Function
from torchstray.devices.errors import NotSimulatedError
from torchstray.devices.machine import Machine
from torchstray.devices.one_rank.role import Role
from torchstray.devices.replacing import around

_REASON = "No other rank is there to send it."


def patches(role: Role) -> Iterator[Patch]:
    recorded = deque(_recorded(role.sent) if role.rank and role.sent else ())
    for module in (dist, dist.distributed_c10d):
        yield around(module, "broadcast_object_list", partial(_broadcast, role, recorded), _REASON)
        yield around(module, "recv_object_list", _receive, _REASON)


def _recorded(file: Path) -> Iterator[bytes]:
    with suppress(FileNotFoundError, EOFError), file.open("rb") as stream:
        while True:
            yield pickle.load(stream)


def _broadcast(
    role: Role, recorded: deque[bytes], machine: Machine, original: Function, /, *args: Any, **kwargs: Any
) -> None:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    objects, source = given["object_list"], given.get("src") or 0
    if (in_group := given.get("group_src")) is not None:
        source = dist.get_global_rank(group, in_group) if (group := given.get("group")) else in_group
    if source == dist.get_rank():
        original(*args, **kwargs)
        if role.sent and source == 0:
            with role.sent.open("ab") as stream:
                pickle.dump(pickle.dumps(objects), stream)
    elif source == 0 and recorded:
        objects[:] = pickle.loads(recorded.popleft())
    else:
        _receive(machine, original, objects)


def _receive(machine: Machine, original: Function, /, object_list: list[Any], *_: Any, **__: Any) -> None:
    """The list stays as it is, unless it holds only the places for what would arrive."""
    if all(each is None for each in object_list):
        way_around = "`torchstray run` starts every rank."
        raise NotSimulatedError.for_lack_of("an object from another rank in a dry run", way_around)
