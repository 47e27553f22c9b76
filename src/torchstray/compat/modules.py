"""The private parts of `nn.Module`.

Its public iterators recurse, hide second names for one tensor, and can be overridden by user code.
"""

import re
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from torchstray.compat.fsdp import is_kept_by_fsdp

BOOKKEEPING = frozenset(vars(nn.Module()))
"""The attributes that every module has."""

CALL_CODE = nn.Module._call_impl.__code__
"""On the stack for as long as a module is being called."""

_GLOBAL_HOOKS = re.compile(r"_global_(forward|backward)_(pre_)?hooks")


def own_parameters(module: nn.Module) -> Mapping[str, Any]:
    return _table(module, "_parameters")


def own_buffers(module: nn.Module) -> Mapping[str, Any]:
    return _table(module, "_buffers")


def own_children(module: nn.Module) -> Mapping[str, Any]:
    return _table(module, "_modules")


def parameters_below(module: nn.Module) -> list[Any]:
    """What `parameters()` gives unless it is overridden, without calling any method of the module."""
    modules, seen = [module], {id(module), id(None)}
    for parent in modules:
        children = {id(child): child for child in own_children(parent).values() if id(child) not in seen}
        seen.update(children)
        modules += children.values()
    found = {id(each): each for owner in modules for each in own_parameters(owner).values()}
    return [parameter for parameter in found.values() if parameter is not None]


def global_hooks() -> list[Callable[..., Any]]:
    """Those that run around every module."""
    tables = (table for name, table in vars(nn.modules.module).items() if _GLOBAL_HOOKS.fullmatch(name))
    return [hook for table in tables for hook in table.values()]


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def is_refreshed_by_torch(module: nn.Module, attribute: str) -> bool:
    """Whether an RNN, `weight_norm`, `spectral_norm`, pruning or FSDP sets this plain attribute as needed."""
    if is_kept_by_fsdp(module, attribute):
        return True
    if attribute == "_flat_weights":
        return isinstance(module, nn.RNNBase)
    return any(
        attribute in (getattr(hook, "name", None), getattr(hook, "_tensor_name", None))
        for hook in _table(module, "_forward_pre_hooks").values()
    )


def _table(module: nn.Module, name: str) -> Mapping[str, Any]:
    # Absent until `Module.__init__` has run.
    table: Mapping[str, Any] = module.__dict__.get(name, {})
    return table


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside a `torch.compile` wrapper. Asking for the wrapper's class would import Dynamo."""
    inner: nn.Module = dict(own_children(module).items()).get("_orig_mod", module)
    return inner


def add_own_pre_hook(module: nn.Module, hook: Callable[..., None]) -> None:
    """Put a first pre-hook on a ScriptModule, or on a copy or replica that shares its table of hooks."""
    hooks = [(-id(hook), hook), *_table(module, "_forward_pre_hooks").items()]
    vars(module)["_forward_pre_hooks"] = OrderedDict(hooks)
