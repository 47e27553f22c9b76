"""What sets one kind of accelerator apart from another."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch

from torchstray.compat.late_patching import PatchesFor
from torchstray.compat.patching import Patch
from torchstray.device_names import BACKENDS
from torchstray.devices.operator_hook import OperatorHook

if TYPE_CHECKING:
    from torchstray.devices.machine import Machine

Function = Callable[..., Any]
Handler = Callable[["Machine", Function, tuple[Any, ...], dict[str, Any]], Any]
"""Runs `func(*args, **kwargs)` on a machine. The function mode is off inside it."""


@dataclass(frozen=True, kw_only=True)
class Backend:
    """What a kind of accelerator does and can do. Other code asks these fields, and never tests the name."""

    name: str
    """The type of its devices."""
    mixing_rules: str
    """The module whose `RULEBOOK` says which mixes of devices it refuses. Most programs never import it."""
    patches: Callable[["Machine"], Iterable[Patch]]
    """Its Python API. They are applied after the common patches, and so can override those."""
    missing_device: Callable[[torch.device], Exception]
    """The error for an index beyond the last device."""
    handlers: Mapping[Function, Handler] = field(default_factory=dict)
    """Functions that it treats differently from other backends."""
    hooks: Callable[["Machine"], Iterable[OperatorHook]] = lambda machine: ()
    """They see, refuse or replace its operators."""
    late_patches: Mapping[str, PatchesFor] = field(default_factory=dict)
    """Patches for modules that the program may import, by name."""
    surroundings: Callable[["Machine"], AbstractContextManager[object]] = nullcontext
    """Anything else to have in force while it is simulated."""
    visible_count: Callable[["Machine"], int] = lambda machine: len(machine.devices)
    """How many of the machine's devices the environment lets the program use."""
    fork_error: str | None = None
    """The error for using it in a forked child after the parent has, or None if that works."""
    pinning_error: str | None = None
    """The error for making a tensor on it with `pin_memory=True`, or None if that is not checked."""
    has_generators: bool = False
    """Whether a random operation needs a `torch.Generator` of its own device type."""
    replaces_parameters: bool = False
    """Whether a move to it puts a new Parameter in each module, so that ties and optimizers break."""
    provides_torch_xla: bool = False


def backend_named(name: str) -> Backend:
    """The backend of a name in `BACKENDS`, which is imported only when it is asked for."""
    backend: Backend = import_module(BACKENDS[name]).BACKEND
    return backend
