"""Finds the variable that keeps leaked memory alive, and the line that adds to it."""

import sys
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor

from torchstray.analysis.stack import frames, is_installed, variables_of
from torchstray.compat.autograd import nodes_behind, saved_by
from torchstray.compat.frames import is_ours
from torchstray.devices import machine as machines
from torchstray.devices.cuda.memory.history import Allocation
from torchstray.devices.cuda.memory.tracker import allocations_held_by
from torchstray.diagnose.memory.keeping_lines import keeping_line
from torchstray.report.finding import Location

_MOST_OBJECTS = 300_000
_MOST_DEPTH = 8
_NEARLY_ALL = 0.8


@dataclass(frozen=True)
class Keeper:
    name: str
    location: Location
    remedy: str
    keeps_graph: bool
    may_be_bounded: bool
    """Whether the source shows a way for it to stop growing."""
    most_items: int | None


@dataclass(eq=False)
class _Name:
    """A variable or an attribute, with the leaked memory that can be reached from it."""

    name: str
    parent: "_Name | None"
    file: str | None
    """Of its function, or of its owner's class."""
    most_items: int | None
    direct: set[Allocation] = field(default_factory=set)
    in_graphs: set[Allocation] = field(default_factory=set)

    @property
    def size(self) -> int:
        return sum(each.size for each in self.direct | self.in_graphs)

    def lineage(self) -> Iterator["_Name"]:
        yield self
        if self.parent is not None:
            yield from self.parent.lineage()


def find_keeper(leaked: Sequence[Allocation], loop: Location | None) -> Keeper | None:
    """Call it on the program's stack, with torch functions disabled."""
    names = _names_that_reach(set(leaked))
    most = max((name.size for name in names), default=0)
    if most < sum(each.size for each in leaked) / 4:
        return None
    files = [frame.f_code.co_filename for frame in frames()]
    files += [each.user_line.file for each in leaked[:100] if each.user_line]
    choices = []
    for name in (name for name in names if name.size >= _NEARLY_ALL * most):
        own_files = [file for file in dict.fromkeys([name.file, *files]) if file and not is_installed(file)]
        keeps_graph = sum(each.size for each in name.in_graphs - name.direct) > name.size / 2
        if line := keeping_line(name.name, own_files, loop, keeps_graph=keeps_graph):
            remedy, is_bounded = line.remedy, line.may_be_bounded
            keeper = Keeper(line.target, line.location, remedy, keeps_graph, is_bounded, name.most_items)
            choices.append((line.certainty, len(list(name.lineage())), keeper))
    return max(choices, key=lambda choice: choice[:2])[2] if choices else None


def _names_that_reach(leaked: set[Allocation]) -> list[_Name]:
    pending = deque((name, value, 0) for name, value in _variables())
    seen: set[int] = set()
    reached: dict[_Name, None] = {}
    while pending and len(seen) < _MOST_OBJECTS:
        name, value, depth = pending.popleft()
        if issubclass(type(value), Tensor):
            direct, in_graph = _held_by(value, leaked)  # type: ignore[arg-type]
            for each in name.lineage() if direct or in_graph else ():
                each.direct |= direct
                each.in_graphs |= in_graph
                reached[each] = None
        elif id(value) not in seen and depth < _MOST_DEPTH:
            seen.add(id(value))
            pending += ((inner, held, depth + 1) for inner, held in _contents(name, value))
    return list(reached)


def _held_by(tensor: Tensor, leaked: set[Allocation]) -> tuple[set[Allocation], set[Allocation]]:
    may_have_hooks = machines.running is None or machines.running.has_saved_tensor_hooks
    saved = (
        each for node in nodes_behind([tensor]) for each in saved_by(node, may_have_hooks=may_have_hooks)
    )
    in_graph = (allocation for each in saved for allocation in allocations_held_by(each))
    return leaked.intersection(allocations_held_by(tensor)), leaked.intersection(in_graph)


def _variables() -> Iterator[tuple[_Name, object]]:
    """The user's own come first, so that a thing is known by their name for it."""
    for frame in sorted(frames(), key=lambda frame: is_installed(frame.f_code.co_filename)):
        file = frame.f_code.co_filename
        variables = variables_of(frame) if is_installed(file) else frame.f_globals | variables_of(frame)
        yield from ((_name(name, value, None, file), value) for name, value in variables.items())


def _contents(holder: _Name, value: Any) -> Iterator[tuple[_Name, object]]:
    kind = type(value)
    for container in (list, tuple, deque, set):
        if issubclass(kind, container):
            yield from ((holder, item) for item in list(container.__iter__(value)))
    if issubclass(kind, dict):
        yield from ((holder, item) for item in list(dict.values(value)))
    elif not issubclass(kind, type | ModuleType | FunctionType) and kind.__dictoffset__:
        file = getattr(sys.modules.get(kind.__module__), "__file__", None)
        if not (file and is_ours(file)):
            attributes = dict(object.__getattribute__(value, "__dict__"))
            for name, held in (attributes | attributes.get("_buffers", {})).items():
                yield _name(name, held, holder, file), held


def _name(name: str, value: object, parent: _Name | None, file: str | None) -> _Name:
    return _Name(name, parent, file, value.maxlen if type(value) is deque else None)
