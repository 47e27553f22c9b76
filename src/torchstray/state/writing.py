"""Replacing an object wherever a model holds it, without running any code of the user's.

A mutable holder is written to. An immutable or shared one is rebuilt, and then replaced in its turn, so
references that were identical stay identical.
"""

import collections
import functools
import types
from collections.abc import Callable
from typing import Any

from torchstray.compat.modules import own_buffers, own_children, own_parameters
from torchstray.compat.scripting import is_scripted, set_script_attribute
from torchstray.state.contents import Layout, behind_proxy
from torchstray.state.copies import dict_base, function_with, shallow_copy, with_items
from torchstray.state.object_graph import Node, Place
from torchstray.state.reference import ReferenceKind

_TABLES: dict[ReferenceKind, Callable[[Any], Any]] = {
    ReferenceKind.PARAMETER: own_parameters,
    ReferenceKind.BUFFER: own_buffers,
    ReferenceKind.CHILD: own_children,
}


class _UnwritableError(Exception):
    """The holder has no way to take another value."""


class Writer:
    def __init__(self) -> None:
        self.refused: list[Node] = []
        """What could not be replaced in all of its places."""
        self._layout: Callable[[type], Layout] = functools.cache(Layout.of)

    def replace(self, node: Node, value: object) -> None:
        node.value = value
        changed = [node]
        while changed:
            current = changed.pop()
            for place in current.places:
                if place.held == id(current.value):
                    continue
                try:
                    if self._write(place, current.value):
                        changed.append(place.holder)
                except _UnwritableError:
                    self.refused.append(node)

    def _write(self, place: Place, value: object) -> bool:
        """Gives whether the holder is now another object."""
        holder, before = place.holder, place.holder.value
        layout = self._layout(type(before))
        if place.slot is ReferenceKind.MEMO:
            raise _UnwritableError
        if (rebuilt := _rebuilt(before, layout, place, value)) is not None:
            holder.value = rebuilt
        else:
            target = shallow_copy(before, layout) if holder.copy_on_write else before
            _store(target, layout, place, value)
            holder.value, holder.copy_on_write = target, False
        place.held = id(value)
        return holder.value is not before


def _rebuilt(holder: Any, layout: Layout, place: Place, value: Any) -> Any:
    """The holder with `value` in the place, or None if that place can be written to."""
    kind = type(holder)
    if place.slot is ReferenceKind.CELL:
        return function_with(
            holder, (value if id(cell) == place.held else cell for cell in holder.__closure__)
        )
    if place.slot in (ReferenceKind.ITEM, ReferenceKind.FIELD, ReferenceKind.ELEMENT) and issubclass(
        kind, tuple | frozenset
    ):
        items = (tuple if issubclass(kind, tuple) else frozenset).__iter__(holder)
        return with_items(holder, [value if id(item) == place.held else item for item in items], layout)
    if place.slot is ReferenceKind.MEMBER and kind is types.MethodType:
        return types.MethodType(holder.__func__, value)
    if place.slot is ReferenceKind.MEMBER and kind is types.BuiltinMethodType:
        return getattr(value, holder.__name__)
    return None


def _store(holder: Any, layout: Layout, place: Place, value: object) -> None:
    if place.slot in _TABLES:
        table = _TABLES[place.slot](holder)
        if place.key in table and id(table[place.key]) == place.held:
            table[place.key] = value
    elif is_scripted(holder):
        set_script_attribute(holder, place.key, value)
    elif place.slot in (ReferenceKind.ATTRIBUTE, ReferenceKind.CLASS_ATTRIBUTE):
        _store_attribute(holder, layout, place, value)
    elif place.slot is ReferenceKind.MEMBER:
        _store_member(holder, layout, place, value)
    elif issubclass(type(holder), set):
        _store_element(holder, place, value)
    elif issubclass(type(holder), list | collections.deque):
        _store_in_sequence(holder, place, value)
    else:
        mapping = behind_proxy(holder) if type(holder) is types.MappingProxyType else holder
        (_store_key if place.slot is ReferenceKind.ELEMENT else _store_in_mapping)(mapping, place, value)


def _store_attribute(holder: object, layout: Layout, place: Place, value: object) -> None:
    """A class attribute is shadowed, so that other instances keep what they had."""
    if layout.instance_dict is None:
        raise _UnwritableError
    attributes = layout.attributes(holder)
    if place.key in attributes:
        if id(attributes[place.key]) == place.held:
            attributes[place.key] = value
    elif place.slot is ReferenceKind.CLASS_ATTRIBUTE:
        attributes[place.key] = value


def _store_member(holder: Any, layout: Layout, place: Place, value: object) -> None:
    if type(holder) is types.CellType:
        if id(holder.cell_contents) == place.held:
            holder.cell_contents = value
        return
    members = dict(layout.filled_members(holder))
    if id(members.get(place.key)) != place.held:
        return
    if issubclass(type(holder), functools.partial) and place.key in ("func", "args", "keywords"):
        members[place.key] = value
        state = (members["func"], members["args"], members["keywords"], vars(holder))
        functools.partial.__setstate__(holder, state)  # type: ignore[attr-defined]
    else:
        layout.members[place.key].__set__(holder, value)


def _store_element(collection: set[Any], place: Place, value: object) -> None:
    for element in [element for element in set.__iter__(collection) if id(element) == place.held]:
        set.discard(collection, element)
        set.add(collection, value)


def _store_in_sequence(sequence: Any, place: Place, value: object) -> None:
    base: Any = list if issubclass(type(sequence), list) else collections.deque
    if place.key < base.__len__(sequence) and id(base.__getitem__(sequence, place.key)) == place.held:
        base.__setitem__(sequence, place.key, value)


def _store_in_mapping(mapping: dict[Any, Any], place: Place, value: object) -> None:
    if id(dict.get(mapping, place.key)) == place.held:
        keys = [place.key]
    else:  # The key may have been replaced too.
        keys = [key for key, held in dict.items(mapping) if id(held) == place.held]
    for key in keys:
        dict_base(mapping).__setitem__(mapping, key, value)


def _store_key(mapping: dict[Any, Any], place: Place, value: object) -> None:
    base = dict_base(mapping)
    pairs = list(base.items(mapping))
    base.clear(mapping)
    for key, held in pairs:
        base.__setitem__(mapping, value if id(key) == place.held else key, held)
