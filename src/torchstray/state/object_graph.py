"""Who refers to what in a model, in a form that keeps no replaced value alive."""

import sys
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from torchstray.compat.registration import hook_tables
from torchstray.compat.scripting import is_scripted
from torchstray.state.contents import MEMOISER
from torchstray.state.reference import REGISTERED_SLOTS, Reference, ReferenceKind

_REFERENCES_TO_AN_UNSHARED_CELL = 3
"""From its closure, its node and the call that counts them."""


@dataclass(slots=True, eq=False)
class Place:
    """One reference to a node's value."""

    holder: "Node"
    slot: ReferenceKind
    key: Any
    held: int
    """The id of what was last seen or put there. Anything else in the place is not ours to replace."""


@dataclass(slots=True, eq=False)
class Node:
    """One object of the walk. `value` follows every replacement."""

    value: Any
    route: Reference = field(default_factory=lambda: Reference(None))
    """The first way to it, without the values."""
    places: list[Place] = field(default_factory=list)
    copy_on_write: bool = False
    """Others than this model may hold it, so it is copied before it is first written to."""
    memoised: bool = False
    """An `lru_cache` holds it, where nothing can be written."""

    @property
    def path(self) -> str:
        return self.route.path

    @property
    def is_registered(self) -> bool:
        """Whether some module has it as a parameter, buffer or child."""
        return any(place.slot in REGISTERED_SLOTS for place in self.places)


class ObjectGraph:
    """A node for each object in some walks. Look nodes up before replacing any, since ids get reused."""

    def __init__(self) -> None:
        self._nodes: dict[int, Node] = {}
        self._contents: dict[Node, list[Node]] = {}
        self._shared: list[Node] = []
        self._has_cells = False

    def __iter__(self) -> Iterator[Node]:
        return iter(self._nodes.values())

    def find(self, value: object) -> Node | None:
        return self._nodes.get(id(value))

    def add(self, reference: Reference) -> Node:
        """Take in one reference, after its parent."""
        if reference.parent is None:
            return self._node(reference.value, Reference(None))
        holder, slot, key = self._nodes[id(reference.parent.value)], reference.slot, reference.key
        node = self._node(reference.value, Reference(None, holder.route, slot, key))
        is_function = type(holder.value) is types.FunctionType
        if slot is ReferenceKind.CLASS_ATTRIBUTE or (is_function and slot is ReferenceKind.MEMBER):
            self._shared.append(node)
        elif slot is ReferenceKind.ATTRIBUTE and is_scripted(holder.value):
            self._shared.append(node)  # Python sees a copy of a container, so it is replaced as a whole.
        if slot is ReferenceKind.CELL:
            holder, slot, key = self._cell(holder, key), ReferenceKind.MEMBER, "cell_contents"
        self._link(holder, slot, key, node)
        return node

    def mark_shared(self, also: Iterable[Node] = ()) -> None:
        """Once all is added: work out what may not be written to. That covers `also`, with its contents."""
        for node in self._below([*self._shared, *also], _changes_in_place):
            node.copy_on_write = True
        memoisers = [node for node in self if type(node.value) is MEMOISER]
        for node in self._below(memoisers, lambda value: issubclass(type(value), nn.Module)):
            node.memoised = True

    def keep_variables_of_hooks(self, modules: Iterable[nn.Module]) -> None:
        """A variable that a hook shares with other code must stay one variable, so it is written in place."""
        for module in modules if self._has_cells else ():
            pending = [hook for table in hook_tables(module) for hook in table.values()]
            while pending:
                hook = pending.pop()
                if type(hook) is types.FunctionType:
                    pending.append(vars(hook).get("__wrapped__"))
                    for cell in list(filter(None, map(self.find, hook.__closure__ or ()))):
                        cell.copy_on_write = sys.getrefcount(cell.value) <= _REFERENCES_TO_AN_UNSHARED_CELL

    def _below(self, starts: list[Node], stops: Callable[[Any], bool]) -> set[Node]:
        found: set[Node] = set()
        while starts:
            node = starts.pop()
            if node not in found and not stops(node.value):
                found.add(node)
                starts += self._contents.get(node, ())
        return found

    def _node(self, value: object, route: Reference) -> Node:
        node = self._nodes.get(id(value))
        if node is None:
            # `copy.deepcopy` shares functions between a model and its copy.
            node = self._nodes[id(value)] = Node(
                value, route, copy_on_write=type(value) is types.FunctionType
            )
        return node

    def _link(self, holder: Node, slot: ReferenceKind, key: Any, node: Node) -> None:
        node.places.append(Place(holder, slot, key, id(node.value)))
        self._contents.setdefault(holder, []).append(node)

    def _cell(self, function: Node, position: int) -> Node:
        cell = self._node(function.value.__closure__[position], function.route)
        cell.copy_on_write = True
        self._has_cells = True
        self._link(function, ReferenceKind.CELL, position, cell)
        return cell


def _changes_in_place(value: object) -> bool:
    kind = type(value)
    return issubclass(kind, nn.Module) or (issubclass(kind, Tensor) and isinstance(value, nn.Parameter))
