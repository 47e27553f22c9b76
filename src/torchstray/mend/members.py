"""Registering hidden layers and trainable tensors, while they stay where the model's code keeps them.

`self.heads[0]` is also registered as `heads_0`. The list remains a list, so the model's code can append to
it or replace it, and `refresh` brings the registrations into line before anything reads them.
"""

import re
from collections.abc import Collection, Iterator
from typing import Any

from torch import nn

from torchstray.compat.modules import is_refreshed_by_torch, own_children
from torchstray.compat.registration import buffer_table, child_table, parameter_table
from torchstray.compat.storage import disable_torch_function
from torchstray.mend.own_code import enumerates_children
from torchstray.mend.policy import is_memoised, is_module, is_on_class, is_tensor
from torchstray.mend.record import Record, amend, record_of
from torchstray.state.boundaries import contains
from torchstray.state.contents import UNLISTED, unlisted_layers
from torchstray.state.ignoring import ignored_names
from torchstray.state.reference import Reference, ReferenceKind
from torchstray.state.walk import Walk


def is_trainable_leaf(value: Any) -> bool:
    with disable_torch_function():
        return is_tensor(value) and value.requires_grad and value.is_leaf


def own_references(module: nn.Module, attributes: Collection[str] | None = None) -> Iterator[Reference]:
    """What the module holds by itself, down to other modules, apart from what is ignored or adopted."""
    adopted = record_of(module).adopted

    def is_wanted(reference: Reference) -> bool:
        name = reference.attribute.key
        if reference.ignored or name in adopted or is_refreshed_by_torch(module, name):
            return False
        return attributes is None or name in attributes

    for reference in Walk(module, lambda reference: not is_module(reference.value) and is_wanted(reference)):
        if reference.parent is not None and is_wanted(reference):
            yield reference


def is_member(reference: Reference, record: Record) -> bool:
    """Whether it is a layer or a trainable tensor that this reference does not register."""
    value = reference.value
    if is_tensor(value):
        is_meant = isinstance(value, nn.Parameter) and reference.slot is not ReferenceKind.BUFFER
        if not is_meant and not (reference.attribute.key in record.trainable and is_trainable_leaf(value)):
            return False
    elif not is_module(value):
        return False
    return (
        reference.slot not in (ReferenceKind.PARAMETER, ReferenceKind.CHILD)
        and not is_on_class(reference)
        and not is_memoised(reference)
    )


def adopted_members(module: nn.Module) -> dict[str, Any]:
    """By name, all that a repair has registered in the module."""
    record = record_of(module)
    found = {**unlisted_layers(module), **child_table(module), **parameter_table(module)}
    return {name: held for name, held in found.items() if name in record.adopted or name in record.promoted}


def refresh(module: nn.Module) -> list[nn.Module]:
    """Register what has come into the watched attributes, and release what has gone. Gives the new layers."""
    record = record_of(module)
    seen = _fingerprint(module, record)
    if seen is not None and seen == record.last_seen and not has_adopted_its_parent(module):
        return []
    before = {name: held for name, held in adopted_members(module).items() if name in record.adopted}
    references = [
        reference for reference in own_references(module, record.watched) if is_member(reference, record)
    ]
    wanted = _to_adopt(module, record, references, before)
    names = {path: name for name, path in record.adopted.items()}
    for name, path in record.adopted.items():
        if path not in wanted or is_module(wanted[path]) != is_module(before.get(name)):
            for table in (vars(module), child_table(module), parameter_table(module)):
                table.pop(name, None)
    adopted = {}
    for path, member in wanted.items():
        name = names.get(path) or free_name(module, path, names.values())
        _table_for(module, member)[name] = member
        adopted[name] = path
    vars(module).pop(UNLISTED, None)
    if unlisted := tuple(name for name in adopted if name in vars(module)):
        vars(module)[UNLISTED] = unlisted
    in_use = {reference.attribute.key for reference in references} | record.trainable
    watched = frozenset(
        name for name in record.watched if name in in_use or is_vacant(vars(module).get(name))
    )
    amend(module, adopted=adopted, watched=watched, last_seen=seen if watched == record.watched else None)
    known = set(map(id, before.values()))
    return [member for member in wanted.values() if is_module(member) and id(member) not in known]


def is_vacant(value: object) -> bool:
    """Whether it is an empty container, which may be meant for layers."""
    return type(value) in (list, dict) and not value


def _fingerprint(module: nn.Module, record: Record) -> object:
    """A cheap summary of the watched attributes, or None if one of them has more than one level."""
    summary: list[object] = [ignored_names(module), len(own_children(module))]
    for name in sorted(record.watched):
        held = vars(module).get(name)
        if type(held) not in (list, tuple, dict):
            held = [held]
        assert held is not None
        for key, item in held.items() if type(held) is dict else enumerate(held):
            if not (item is None or is_module(item) or is_tensor(item)):
                return None
            summary.append((name, key if type(key) in (str, int) else id(key), id(item)))
    return summary


def has_adopted_its_parent(module: nn.Module) -> bool:
    """A module that is repaired in its `__init__` cannot yet tell its parent from a hidden layer."""
    adopted = record_of(module).adopted
    if not adopted:
        return False
    layers = (layer for name, layer in own_children(module).items() if name in adopted)
    return any(own_children(layer) and contains(layer, module) for layer in layers)


def _to_adopt(
    module: nn.Module, record: Record, references: list[Reference], before: dict[str, Any]
) -> dict[str, Any]:
    taken = _registered_below(module, record)
    earlier = set(map(id, before.values()))
    wanted = {}
    # Layers go first, since a list of their weights needs no registration of its own.
    for reference in sorted(references, key=lambda reference: not is_module(reference.value)):
        member, path = reference.value, reference.path
        if id(member) in taken or path in record.elsewhere or path in record.left:
            continue
        if is_module(member):
            if contains(member, module) or (id(member) not in earlier and _is_frozen(member)):
                continue
            taken |= _registered_below(member, Record())
        taken.add(id(member))
        wanted[path] = member
    return wanted


def _registered_below(module: nn.Module, record: Record) -> set[int]:
    """The ids of the module, its descendants and their parameters, apart from what it has adopted."""
    found, pending = {id(module)}, [(module, record.adopted)]
    while pending:
        current, skipped = pending.pop()
        found.update(id(held) for name, held in parameter_table(current).items() if name not in skipped)
        for name, child in (*own_children(current).items(), *unlisted_layers(current).items()):
            if child is not None and name not in skipped and id(child) not in found:
                found.add(id(child))
                pending.append((child, {}))
    return found


def _is_frozen(layer: nn.Module) -> bool:
    """A teacher is hidden on purpose: it should move, and stay out of checkpoints and of `train()`."""
    parameters = [
        reference.value for reference in Walk(layer, _is_child) if reference.slot is ReferenceKind.PARAMETER
    ]
    with disable_torch_function():
        return bool(parameters) and not any(parameter.requires_grad for parameter in parameters)


def _is_child(reference: Reference) -> bool:
    return reference.slot is ReferenceKind.CHILD


def _table_for(module: nn.Module, member: object) -> dict[str, Any]:
    if not is_module(member):
        return parameter_table(module)
    return vars(module) if enumerates_children(type(module)) else child_table(module)


def free_name(module: nn.Module, path: str, reserved: Collection[str] = ()) -> str:
    """These names are keys in users' checkpoints, so this rule can never change."""
    name = re.sub(r"[\W_]+", "_", path).strip("_") or "member"
    tables = (vars(module), parameter_table(module), buffer_table(module), child_table(module), reserved)
    while any(name in table for table in tables) or hasattr(type(module), name):
        name += "_"
    return name
