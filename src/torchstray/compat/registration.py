"""Changing what an `nn.Module` has registered, and the private methods through which torch reads it.

`setattr` and `register_*` would run the user's overrides and global hooks, and refuse a name that is in use.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from torchstray.compat.storage import disable_torch_function

LOAD = "_load_from_state_dict"
"""Called on each module, before its children, with a copy of the checkpoint that it may change."""

REPLICATE = "_replicate_for_data_parallel"
"""Gives a shallow copy, which `DataParallel` then fills with copies of all that is registered."""

CHILD_TABLE = "_modules"
_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")

ASSIGNS = "assign_to_params_buffers"
"""The key in a module's metadata that says `load_state_dict(assign=True)`."""


def parameter_table(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def child_table(module: nn.Module) -> dict[str, Any]:
    return module._modules


def drop_buffer(module: nn.Module, name: str) -> None:
    del module._buffers[name]
    module._non_persistent_buffers_set.discard(name)


def is_replica(module: nn.Module) -> bool:
    return "_is_replica" in vars(module)


def replicated_parameters(replica: nn.Module) -> dict[str, Tensor]:
    """A replica's copies are no leaves, so `replicate` lists them apart."""
    copies: dict[str, Tensor] = vars(replica).get("_former_parameters", {})
    return copies


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """The tables of hooks on the module and on its own parameters that are not empty."""
    attributes = vars(module)
    tables = [table for name in _HOOK_TABLES if (table := attributes.get(name))]
    with disable_torch_function():
        parameters = attributes.get("_parameters", {}).values()
        return tables + [table for each in parameters if (table := getattr(each, "_backward_hooks", None))]


def remove_pre_hook(module: nn.Module, hook: Callable[..., None]) -> None:
    table = module._forward_pre_hooks
    for key in [key for key, found in table.items() if found is hook]:
        del table[key]
