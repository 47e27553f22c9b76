"""Watching chosen statements of a running program: what each expression gives, and what is in scope.

A finding says which line is wrong. An edit also needs to know which part of the line is on which device, and
which name on that line stands for the right one.
"""

import ast
import itertools
import os
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from torchstray.analysis.stack import variables_of
from torchstray.compat.function_modes import factories
from torchstray.compat.modules import own_buffers, own_children, own_parameters
from torchstray.compat.rewriting import first_free_index
from torchstray.compat.storage import disable_torch_function
from torchstray.devices import machine as machines
from torchstray.diagnose.containment import contained
from torchstray.fixing.facts import Fact, Observation, Observations, Position, ValueKind, position_in
from torchstray.report.cells import in_cell
from torchstray.report.finding import Location
from torchstray.state.contents import Layout
from torchstray.state.tags import device_of
from torchstray.state.walk import Walk, is_state

_VALUE, _SCOPE = "__torchstray_value__", "__torchstray_scope__"
_WATCHED = (
    *(ast.Name, ast.Attribute, ast.Subscript, ast.Call, ast.BinOp, ast.UnaryOp, ast.Compare, ast.IfExp),
    *(ast.List, ast.Dict, ast.ListComp, ast.DictComp),
)
_CONTAINERS: dict[type, ValueKind] = {list: ValueKind.LIST, tuple: ValueKind.TUPLE, dict: ValueKind.DICT}
_DEVICE_NAME = re.compile(r"cpu|[a-z]{3,4}(:\d+)?")
_MOST_ITEMS = 200
"""That are looked at in one container or model. An eighth as many at each level below, until none are."""
_ACTIVITY = "watching a line to be fixed"
_OTHER = Fact(ValueKind.OTHER)


class Probes:
    """The source pass that adds the probes, and what they have seen."""

    def __init__(self, statements: Collection[Location], edited: Collection[str]) -> None:
        self.observations: Observations = {}
        self.names = {_VALUE: self._on_value, _SCOPE: self._on_scope}
        self._statements = statements
        self._files = {*edited, *(each.file for each in statements)}
        self._sites: list[tuple[Location, Position | None]] = []
        self._visits: Counter[int] = Counter()

    def wants(self, file: str) -> bool:
        """An edited file too, since cached bytecode would hide its edits."""
        return _place(file, 0).file in self._files

    def rewrite(self, tree: ast.Module, file: str) -> None:
        for block in list(_blocks(tree)):
            for index in reversed(range(first_free_index(block), len(block))):
                statement = block[index]
                location = _place(file, getattr(statement, "lineno", 0))
                if location in self._statements and not _is_ours(getattr(statement, "value", None)):
                    self._watch_parts(statement, statement, location)
                    probe = ast.Expr(self._call(_SCOPE, location, None, statement))
                    block.insert(index, ast.copy_location(probe, statement))

    def _watch_parts(self, node: ast.AST, statement: ast.stmt, location: Location) -> None:
        def watched(part: Any) -> Any:
            if not isinstance(part, ast.AST) or isinstance(part, ast.stmt | ast.pattern | ast.ExceptHandler):
                return part
            is_read = isinstance(getattr(part, "ctx", ast.Load()), ast.Load)
            is_the_users = hasattr(part, "lineno") and not _is_ours(part)
            self._watch_parts(part, statement, location)
            if isinstance(part, _WATCHED) and is_read and is_the_users:
                return self._call(_VALUE, location, position_in(statement, part), part, part)
            return part

        for name, child in ast.iter_fields(node):
            if type(child) is list:
                child[:] = map(watched, child)
            elif name not in ("annotation", "returns"):
                setattr(node, name, watched(child))

    def _call(
        self, name: str, location: Location, position: Position | None, at: ast.AST, *args: ast.expr
    ) -> ast.Call:
        self._sites.append((location, position))
        call = ast.Call(ast.Name(name, ast.Load()), [ast.Constant(len(self._sites) - 1), *args], [])
        return ast.copy_location(call, at)

    def _on_value(self, site: int, value: object) -> object:
        location, position = self._sites[site]
        if position is not None and (issubclass(type(value), Tensor) or self._is_due(site)):
            with contained(_ACTIVITY):
                seen = self.observations.setdefault(location, Observation())
                seen.expressions.setdefault(position, set()).add(fact_of(value))
        return value

    def _on_scope(self, site: int) -> None:
        if self._is_due(site):
            frame = sys._getframe(1)
            with contained(_ACTIVITY):
                variables = _readable(frame.f_globals | variables_of(frame))
                seen = self.observations.setdefault(self._sites[site][0], Observation())
                seen.add_variables({code: {fact_of(value)} for code, value in variables})

    def _is_due(self, site: int) -> bool:
        """The first few visits, and then ever fewer."""
        self._visits[site] += 1
        return (visits := self._visits[site]) <= 8 or visits.bit_count() == 1


def _place(file: str, line: int) -> Location:
    place = in_cell(Location(file, line))
    return Location(os.path.realpath(place.file), line, place.cell)


def _blocks(tree: ast.Module) -> Iterator[list[ast.stmt]]:
    for node in ast.walk(tree):
        for _, child in ast.iter_fields(node):
            if type(child) is list and child and isinstance(child[0], ast.stmt):
                yield child


def _is_ours(node: ast.AST | None) -> bool:
    """Whether an earlier source pass put it there."""
    while isinstance(node, ast.Call | ast.Attribute):
        node = node.func if isinstance(node, ast.Call) else node.value
    return isinstance(node, ast.Name) and node.id.startswith("__torchstray")


def _readable(variables: Mapping[str, Any]) -> Iterator[tuple[str, object]]:
    """Each variable, each attribute of `self`, and each setting that is called `device`, with its code."""
    named = {name: value for name, value in variables.items() if not name.startswith("__")}
    if "self" in named:
        named |= {f"self.{name}": value for name, value in _attributes(named["self"]).items()}
    for code, value in named.items():
        if all(map(str.isidentifier, code.split("."))) and not issubclass(type(value), type | FunctionType):
            yield code, value
            if type(value) is dict and "device" in value:
                yield f'{code}["device"]', value["device"]
            elif type(value) is not ModuleType and "device" in (attributes := _attributes(value)):
                yield f"{code}.device", attributes["device"]


def _attributes(value: Any) -> dict[str, object]:
    kind = type(value)
    attributes = {} if issubclass(kind, Tensor) else dict(Layout.of(kind).attributes(value))
    if issubclass(kind, nn.Module):
        attributes |= {**own_parameters(value), **own_buffers(value), **own_children(value)}
    return attributes


def fact_of(value: Any, depth: int = 0) -> Fact:
    kind = type(value)
    with disable_torch_function():
        if issubclass(kind, Tensor):
            return _of_tensor(value)
        if kind is torch.device or (kind is str and _DEVICE_NAME.fullmatch(value)):
            return _of_device(value)
        if issubclass(kind, nn.Module):
            return _of_holder(ValueKind.MODULE, value)
        if issubclass(kind, torch.optim.Optimizer):
            return Fact(ValueKind.OPTIMIZER)
        if issubclass(kind, DataLoader):
            return Fact(ValueKind.LOADER)
        if kind in _CONTAINERS:
            return _of_container(value, depth)
        if any("to" in vars(base) for base in kind.__mro__):
            return _of_holder(ValueKind.MOVABLE, value)
        return Fact(ValueKind.FACTORY) if _is_factory(value) else _OTHER


def _of_tensor(tensor: Tensor) -> Fact:
    is_dense = tensor.layout is torch.strided and not nn.parameter.is_lazy(tensor)
    return Fact(
        ValueKind.TENSOR,
        frozenset({str(device_of(tensor))}),
        dtype=str(tensor.dtype) if tensor.is_floating_point() else None,
        is_scalar=tensor.dim() == 0,
        is_contiguous=not is_dense or tensor.is_contiguous(),
        is_trainable=tensor.requires_grad and tensor.is_leaf,
    )


def _of_device(name: str | torch.device) -> Fact:
    machine, (backend, _, index) = machines.running, str(name).partition(":")
    if machine is None or backend not in ("cpu", machine.backend.name):
        return _OTHER
    device = backend if backend == "cpu" else f"{backend}:{index or machine.thread.index}"
    return Fact(ValueKind.DEVICE, frozenset({device}))


def _of_container(container: Any, depth: int) -> Fact:
    values = container.values() if isinstance(container, dict) else container
    items = frozenset(fact_of(item, depth + 1) for item in itertools.islice(values, _MOST_ITEMS >> 3 * depth))
    devices = frozenset(each for item in items if item.kind is not ValueKind.DEVICE for each in item.devices)
    return Fact(_CONTAINERS[type(container)], devices, items=items)


def _of_holder(kind: ValueKind, holder: Any) -> Fact:
    is_module = kind is ValueKind.MODULE
    walk = Walk(holder, lambda reference: reference.registered or not is_state(reference.value))
    tensors = [
        _of_tensor(reference.value)
        for reference in itertools.islice(walk, _MOST_ITEMS)
        if issubclass(type(reference.value), Tensor) and (reference.registered or not is_module)
    ]
    return Fact(
        kind,
        frozenset().union(*(tensor.devices for tensor in tensors)),
        dtype=next((tensor.dtype for tensor in tensors if tensor.dtype), None),
        has_parameters=is_module and next(nn.Module.parameters(holder), None) is not None,
    )


def _is_factory(value: Any) -> bool:
    while type(value) is FunctionType and "__wrapped__" in vars(value):
        value = vars(value)["__wrapped__"]
    return any(value is each for each in factories())
