"""The methods that a repaired module has in place of its class's. Each calls the class's own in turn."""

import copy
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from torchstray.compat.conversion import APPLY, Convert, conversion_of
from torchstray.compat.registration import LOAD, REPLICATE
from torchstray.mend import checkpoints, own_code, stored
from torchstray.mend.carrying import carry
from torchstray.mend.copies import closures_copied, is_in_closure, replicate
from torchstray.mend.members import has_adopted_its_parent, refresh
from torchstray.mend.methods import Override, overrides_in, set_aside
from torchstray.mend.module_tree import ModuleTree, assign_owners
from torchstray.mend.plan import MovePlan
from torchstray.mend.record import is_repaired, record_of
from torchstray.mend.transaction import MoveTransaction
from torchstray.rules.names import MOVES
from torchstray.state.contents import unlisted_layers

"""The moves that users' classes override."""

_ALWAYS = (APPLY, REPLICATE, "__reduce_ex__")
_WITH_MEMBERS = ("named_modules", "train", "state_dict", LOAD)


def install_overrides(tree: ModuleTree) -> None:
    """Register what the model holds, and give each of its modules the overrides that it needs."""
    assign_owners(tree)
    for module, references in tree.members:
        record = record_of(module)
        install(module, [*_ALWAYS, *bypassing_moves(module)])
        if record.watched or record.promoted:
            install(module, _WITH_MEMBERS)
        if any(map(is_in_closure, references)):
            install(module, ["__deepcopy__"])


def bypassing_moves(module: nn.Module) -> list[str]:
    return [name for name in MOVES if own_code.skips_super(type(module), name)]


def install(module: nn.Module, names: Iterable[str]) -> None:
    """An instance's own attribute of that name, such as a `train` that was disabled on purpose, is kept."""
    for name in (*names, *overrides_in(module)):
        present = vars(module).get(name)
        if name not in vars(module) or (type(present) is Override and present.module() is not module):
            override = override_of(module, name)  # This may give the module another `__dict__`.
            vars(module)[name] = override


def override_of(module: nn.Module, name: str) -> Override:
    return Override(module, name, _FUNCTIONS[name])


def _apply(module: nn.Module, fn: Convert, *args: Any, **kwargs: Any) -> Any:
    if type(fn) is MoveTransaction:  # A module above is moving everything.
        if has_adopted_its_parent(module):
            refresh(module)
        return getattr(type(module), APPLY)(module, fn, *args, **kwargs)

    def own_move(convert: Convert) -> Any:
        return getattr(type(module), APPLY)(module, convert, *args, **kwargs)

    _refresh(module)
    plan = carry(module, fn, own_move, recurse=kwargs.get("recurse", args[0] if args else True))
    if is_repaired(module) and _has_newcomers(plan):
        install_overrides(ModuleTree(module))
    return module


def _has_newcomers(plan: MovePlan) -> bool:
    parameters = (node for node in plan.tensors if isinstance(node.value, nn.Parameter))
    return not all(map(is_repaired, plan.all_modules())) or not all(node.is_registered for node in parameters)


def _bypassing_move(name: str, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """The class's method moves what it chooses of the registered state, and the strays follow."""
    result = getattr(type(module), name)(module, *args, **kwargs)
    try:
        convert = conversion_of(name, *args, **kwargs)
    except (TypeError, RuntimeError):  # The method has arguments of its own, so it is not torch's move.
        return result
    carry(module, convert, lambda convert: None)
    return result


def _refresh(module: nn.Module) -> None:
    # While tracing, the tables hold stand-ins for the parameters.
    if not torch.compiler.is_compiling() and record_of(module).watched and refresh(module):
        install_overrides(ModuleTree(module))


def _named_modules(
    module: nn.Module, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
) -> Iterator[tuple[str, nn.Module]]:
    _refresh(module)
    memo = set() if memo is None else memo
    if module not in memo:
        yield from type(module).named_modules(module, memo, prefix, remove_duplicate)
        for name, layer in unlisted_layers(module).items():
            yield from layer.named_modules(memo, f"{prefix}.{name}" if prefix else name, remove_duplicate)


def _train(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    _refresh(module)
    result = type(module).train(module, *args, **kwargs)
    for layer in unlisted_layers(module).values():
        layer.train(module.training)
    return result


def _state_dict(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    _refresh(module)
    state = type(module).state_dict(module, *args, **kwargs)
    for name, layer in unlisted_layers(module).items():
        prefix = f"{kwargs.get('prefix', '')}{name}."
        layer.state_dict(destination=state, prefix=prefix, keep_vars=kwargs.get("keep_vars", False))
    return state


def _load(module: nn.Module, *args: Any, **kwargs: Any) -> None:
    _refresh(module)
    checkpoints.load(module, *args, **kwargs)


def _deepcopy(module: nn.Module, memo: dict[int, Any]) -> nn.Module:
    with closures_copied(module, memo), set_aside(module, ["__deepcopy__"]):
        duplicate = copy.deepcopy(module, memo)
    install(duplicate, ["__deepcopy__"])
    return duplicate


def _reduce(module: nn.Module, protocol: int) -> Any:
    """Overrides restore themselves from a pickle or a deep copy, except in the two cases here."""
    kind: Any = type(module)
    names = list(overrides_in(module))
    # A shallow copy would share the overrides, and so move the original. Only the caller tells it apart.
    if sys._getframe(2).f_code is copy.copy.__code__:
        with set_aside(module, names):
            duplicate = copy.copy(module)
        install(duplicate, names)
        return lambda: duplicate, ()
    if kind.__reduce__ is object.__reduce__ and kind.__reduce_ex__ is object.__reduce_ex__:
        return kind.__reduce_ex__(module, protocol)
    with set_aside(module, names):
        build, arguments, *rest = kind.__reduce_ex__(module, protocol)
    return *stored.recipe("module", build, arguments, names), *rest


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    APPLY: _apply,
    LOAD: _load,
    REPLICATE: replicate,
    "__deepcopy__": _deepcopy,
    "__reduce_ex__": _reduce,
    "named_modules": _named_modules,
    "state_dict": _state_dict,
    "train": _train,
    **{name: partial(_bypassing_move, name) for name in MOVES},
}
"""Pickles store these names, so none is ever removed."""
