"""What one object holds directly, read without running any code of the user's."""

import collections
import functools
import gc
import itertools
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch
from torch import nn

from torchstray.compat.modules import BOOKKEEPING, own_buffers, own_children, own_parameters
from torchstray.compat.scripting import is_scripted, script_attributes
from torchstray.state.reference import ReferenceKind

Entry = tuple[ReferenceKind, Any, Any]
"""A slot, a key and a value."""

OWN_PREFIX = "_torchstray"
"""Attributes that start so are torchstray's bookkeeping, and no part of a model's state."""

UNLISTED = "_torchstray_unlisted"
"""Names the attributes that a repair has made children in all but name. Pickles store it, with a tuple."""

ATOMS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device, torch.Size}
)
"""Common types that can hold nothing."""

_BUILT_IN_MEMBERS = {
    functools.partial: ("func", "args", "keywords"),
    types.MethodType: ("__self__",),
    types.BuiltinMethodType: ("__self__",),
    types.FunctionType: ("__defaults__", "__kwdefaults__"),
}
MEMOISER: type = type(functools.lru_cache(len))


@dataclass(frozen=True)
class Layout:
    """Where objects of one type keep things. Working this out once a type keeps a walk fast."""

    items: Callable[[Any], Iterable[Entry]] | None
    instance_dict: Any
    members: dict[str, Any]
    class_attributes: dict[str, Any]
    is_module: bool

    @classmethod
    def of(cls, kind: type) -> "Layout":
        descriptors = (vars(base).get("__dict__") for base in kind.__mro__)
        return cls(
            items=next((read for base, read in _ITEM_READERS if issubclass(kind, base)), None),
            instance_dict=next(filter(_is_storage_descriptor, descriptors), None),
            members=dict(_members(kind)),
            class_attributes=_class_attributes(kind),
            is_module=issubclass(kind, nn.Module),
        )

    def attributes(self, value: object) -> dict[str, Any]:
        """The object's own `__dict__`, or a throwaway if it has none."""
        found: dict[str, Any] = {} if self.instance_dict is None else self.instance_dict.__get__(value)
        return found

    def filled_members(self, value: object) -> Iterator[tuple[str, Any]]:
        for name, descriptor in self.members.items():
            with suppress(AttributeError):
                yield name, descriptor.__get__(value)

    def contents(self, value: Any) -> Iterator[Entry]:
        """Everything that `value` holds and has not registered."""
        if self.is_module and is_scripted(value):  # What Python shows of it is only machinery.
            yield from ((ReferenceKind.ATTRIBUTE, *item) for item in script_attributes(value).items())
            return
        if self.items is not None:
            yield from self.items(value)
        attributes = self.attributes(value)
        for name, held in list(attributes.items()):
            if type(held) in ATOMS or (self.is_module and name in BOOKKEEPING):
                continue
            if not str(name).startswith(OWN_PREFIX):
                yield ReferenceKind.ATTRIBUTE, name, held
        if self.members:
            yield from ((ReferenceKind.MEMBER, name, held) for name, held in self.filled_members(value))
        for name, held in self.class_attributes.items():
            if name not in attributes:
                yield ReferenceKind.CLASS_ATTRIBUTE, name, held


def registered_contents(module: nn.Module) -> Iterator[Entry]:
    for slot, table in (
        (ReferenceKind.PARAMETER, own_parameters(module)),
        (ReferenceKind.BUFFER, own_buffers(module)),
        (ReferenceKind.CHILD, own_children(module)),
        (ReferenceKind.CHILD, unlisted_layers(module)),
    ):
        for name, held in table.items():
            if held is not None:
                yield slot, name, held


def unlisted_layers(module: nn.Module) -> dict[str, nn.Module]:
    """What a repair has adopted for a module such as `nn.Sequential`, which would call one more child."""
    attributes = vars(module)
    return {name: attributes[name] for name in attributes.get(UNLISTED, ())}


def _sequence_items(base: Any, sequence: Any) -> Iterable[Entry]:
    held = enumerate(base.__iter__(sequence))
    return [(ReferenceKind.ITEM, index, item) for index, item in held if type(item) not in ATOMS]


def _tuple_items(sequence: tuple[Any, ...]) -> Iterable[Entry]:
    fields = getattr(type(sequence), "_fields", None)
    items = _sequence_items(tuple, sequence)
    if type(fields) is tuple and len(fields) == tuple.__len__(sequence):
        return [(ReferenceKind.FIELD, fields[index], item) for _, index, item in items]
    return items


def _elements(base: Any, collection: Any) -> Iterable[Entry]:
    return [
        (ReferenceKind.ELEMENT, position, item) for _, position, item in _sequence_items(base, collection)
    ]


def _dict_items(mapping: dict[Any, Any]) -> Iterable[Entry]:
    values = [(ReferenceKind.ITEM, key, item) for key, item in dict.items(mapping) if type(item) not in ATOMS]
    return [*values, *_elements(dict, mapping)]


def behind_proxy(proxy: object) -> dict[Any, Any]:
    """The dict that a `MappingProxyType` shows. Its own methods would run those of a user's mapping."""
    return next((found for found in gc.get_referents(proxy) if issubclass(type(found), dict)), {})


def _cells(function: types.FunctionType) -> Iterator[Entry]:
    for position, cell in enumerate(function.__closure__ or ()):
        with suppress(ValueError):  # The variable is not bound.
            yield ReferenceKind.CELL, position, cell.cell_contents


def _memos(memoised: object) -> Iterable[Entry]:
    return [(ReferenceKind.MEMO, arguments, result) for arguments, result in entries_of(memoised)]


_ITEM_READERS: tuple[tuple[type, Callable[[Any], Iterable[Entry]]], ...] = (
    (list, functools.partial(_sequence_items, list)),
    (collections.deque, functools.partial(_sequence_items, collections.deque)),
    (tuple, _tuple_items),
    (dict, _dict_items),
    (types.MappingProxyType, lambda proxy: _dict_items(behind_proxy(proxy))),
    (set, functools.partial(_elements, set)),
    (frozenset, functools.partial(_elements, frozenset)),
    (types.FunctionType, _cells),
    (MEMOISER, _memos),
)


def _is_storage_descriptor(descriptor: object) -> bool:
    return type(descriptor) in (types.GetSetDescriptorType, types.MemberDescriptorType)


def _members(kind: type) -> Iterator[tuple[str, Any]]:
    for base in kind.__mro__:
        namespace = vars(base)
        yield from ((name, namespace[name]) for name in _BUILT_IN_MEMBERS.get(base, ()))
        if "__slots__" in namespace and base not in _BUILT_IN_MEMBERS:
            yield from (item for item in namespace.items() if type(item[1]) is types.MemberDescriptorType)


def _class_attributes(kind: type) -> dict[str, Any]:
    if issubclass(kind, Enum | torch.Tensor):
        return {}
    found: dict[str, Any] = {}
    for base in reversed(kind.__mro__):
        if str(base.__module__).partition(".")[0] not in ("builtins", "torch"):
            found.update(vars(base))
    return {name: held for name, held in found.items() if _is_class_state(name, held)}


def _is_class_state(name: str, held: object) -> bool:
    """Data, and memoised methods. Other methods and descriptors are behaviour."""
    kind = type(held)
    if kind in ATOMS or name.endswith("__") or name.startswith((OWN_PREFIX, "_abc_")):
        return False
    return kind is MEMOISER or not hasattr(kind, "__get__")


def table_of(memoised: Any) -> dict[Any, Any]:
    """The dict whose keys are the remembered arguments. Its values are results only if it is unbounded."""
    attributes = vars(memoised)
    tables = [
        found for found in gc.get_referents(memoised) if type(found) is dict and found is not attributes
    ]
    return tables[-1] if tables else {}


def entries_of(memoised: Any) -> list[tuple[tuple[Any, ...], Any]]:
    """Each remembered call, as its arguments and its result."""
    table = table_of(memoised)
    if memoised.cache_info().maxsize is None:
        entries = list(table.items())
    else:
        # A bounded cache shows the collector each of its links as a key, followed by its result.
        keys, referents = set(map(id, table)), gc.get_referents(memoised)
        entries = [pair for pair in itertools.pairwise(referents) if id(pair[0]) in keys]
    return [(key if type(key) is tuple else (key,), result) for key, result in entries]
