"""A sharded checkpoint holds this rank's shards, which are all that it will load."""

import inspect
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from torchstray.compat import c10d
from torchstray.compat.internals import Internal
from torchstray.compat.late_patching import PatchesFor
from torchstray.compat.patching import Patch
from torchstray.devices.backend import Function
from torchstray.devices.machine import Machine
from torchstray.devices.replacing import around_internal


def _alone(machine: Machine, original: Function, /, *args: Any, **kwargs: Any) -> None:
    original(**inspect.signature(original).bind(*args, **kwargs).arguments | {"use_dist": False})


def _accept_plan(machine: Machine, original: Function, plans: Any, metadata: Any) -> Any:
    """Torch answers with a list of errors, or in older versions with whether there are none."""
    return True if inspect.signature(original).return_annotation is bool else []


def _consolidate(machine: Machine, original: Function, optimizer: Any, to: int = 0) -> None:
    c10d.keep_own_state(optimizer)


_REPLACEMENTS: dict[Internal, Function] = {
    c10d.CHECKPOINT_RANKS: _alone,
    c10d.CHECKPOINT_COVERAGE: _accept_plan,
    c10d.CONSOLIDATE_STATE: _consolidate,
}


def _patches(module: ModuleType) -> Iterator[Patch]:
    for internal, replacement in _REPLACEMENTS.items():
        if internal.module == module.__name__:
            yield around_internal(internal, replacement)


LATE_PATCHES: dict[str, PatchesFor] = {internal.module: _patches for internal in _REPLACEMENTS}
