"""The tensors that went into an expression.

The operands of a failed call are gone with it, unless a name holds them. So they are worked out from the
source: what it reads, and what it makes on the way.
"""

import ast
import inspect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from torchstray.analysis.history import history_of
from torchstray.analysis.model_index import ModelIndex
from torchstray.analysis.scopes import UNKNOWN, Scope, is_a
from torchstray.analysis.source import function_at, own_nodes
from torchstray.analysis.stack import is_installed
from torchstray.compat.function_modes import factories
from torchstray.report.finding import Location
from torchstray.rules.names import TENSOR_UPLOADS
from torchstray.state.tags import CPU, device_of

_NO_TENSOR = frozenset(
    {
        "shape",
        "dtype",
        "device",
        "ndim",
        "size",
        "dim",
        "numel",
        "item",
        "tolist",
        "numpy",
        "len",
        "int",
        "float",
    }
)
"""Attributes, methods and built-in functions. `float` is also a method, and then it gives a tensor."""
_OTHER_FACTORIES = frozenset({"from_numpy", "Tensor", "FloatTensor", "LongTensor", "BoolTensor", "normal"})
_DEEPEST = 12


@dataclass(frozen=True, eq=False)
class OperandSource:
    """A tensor that still exists, or a call that made one."""

    device: torch.device | None
    """None where the source does not tell."""
    tensor: Tensor | None = None
    variable: str | None = None
    """The name that holds the tensor itself."""
    site: Location | None = None
    operation: str = ""


_MOVED = OperandSource(None)


@dataclass(frozen=True)
class SourceReader:
    scope: Scope
    source: torch.device | None = None
    """The wrong device, once it is known."""
    depth: int = 0

    def operands(self, node: ast.AST, *, with_indices: bool = False) -> list[OperandSource]:
        """Where each operand of the operation at `node` came from."""
        parts = _parts(node, with_indices)
        if isinstance(node, ast.Call) and not isinstance(node.func, ast.Attribute):
            parts = [part for part in parts if part is not node.func]
        return [operand for part in parts for operand in self.result(part)]

    def result(self, node: ast.expr) -> list[OperandSource]:
        """What decided the device of an expression that was evaluated with success."""
        value = self.scope.value(node)
        if value is not UNKNOWN:
            return list(_held_in(value, node.id if isinstance(node, ast.Name) else None))
        match node:
            case ast.Name(id=name):
                return self.origin(name)
            case ast.Attribute(attr=name) if name in _NO_TENSOR:
                return []
            case ast.Call():
                return self._call(node)
            case ast.Lambda():
                return []
            case ast.List() | ast.Tuple() | ast.Dict() | ast.Starred() | ast.ListComp():
                return self.operands(node)
        return self._agreed(self.operands(node))

    def origin(self, variable: str) -> list[OperandSource]:
        """Where the value came from that a local variable was last given."""
        assignment = self.scope.assignment(variable) if self.depth < _DEEPEST else None
        if assignment is None:
            return []
        value, scope = assignment
        reader = replace(self, scope=scope, depth=self.depth + 1)
        operands = reader.result(value)
        return [found for operand in operands for found in reader.traced_back(operand)]

    def traced_back(self, operand: OperandSource) -> list[OperandSource]:
        """For a misplaced local variable, what put it there. Any other operand stands for itself."""
        if operand.variable is None or operand.device != self.source:
            return [operand]
        if operand.tensor is not None and history_of(operand.tensor).dropped_move:
            return [operand]
        earlier = self.origin(operand.variable)
        # The variable shows where a call put its tensor, even if the call's source does not.
        known = [
            replace(each, device=self.source) if each.site and not each.device else each for each in earlier
        ]
        return [each for each in known if each.device == self.source] or [operand]

    def _agreed(self, operands: list[OperandSource]) -> list[OperandSource]:
        """An operation that accepted a tensor from the right device gave its result there."""
        elsewhere = [operand for operand in operands if self.source and operand.device != self.source]
        return elsewhere or operands

    def _call(self, call: ast.Call) -> list[OperandSource]:
        callee = self.scope.value(call.func)
        name = name_of(call.func)
        receiver = self.scope.value(call.func.value) if isinstance(call.func, ast.Attribute) else None
        is_method = receiver is not None and not is_a(receiver, ModuleType)
        if _is_factory(callee, name):
            return [OperandSource(self._device_asked(call), site=self._site(call), operation=name)]
        if is_method and name == "cpu":
            return [OperandSource(CPU, site=self._site(call), operation=name)]
        if is_method and name in TENSOR_UPLOADS and not self._only_casts(call):
            return [_MOVED]
        if name in _NO_TENSOR and not (is_method and name in ("int", "float")):
            return []
        if type(callee) is FunctionType and (returned := self._returned(callee, call, receiver)):
            return returned
        if is_a(callee, nn.Module):
            # It worked, so its result is where its weights are.
            weights = [reference.value for reference in ModelIndex(callee).registered[:1]]
            return list(_held_in(weights, None)) or self._agreed(self.operands(call))
        return self._agreed(self.operands(call))

    def _returned(self, function: FunctionType, call: ast.Call, receiver: Any) -> list[OperandSource]:
        """Where the result of a function of the user's came from."""
        code = function.__code__
        first = next((line for _, _, line in code.co_lines() if line and line > code.co_firstlineno), 0)
        definition = function_at(Location(code.co_filename, first))
        if definition is None or is_installed(code.co_filename) or self.depth >= _DEEPEST:
            return []
        bound = [] if receiver is None or is_a(receiver, ModuleType | type) else [receiver]
        arguments = dict(zip(code.co_varnames, [*bound, *map(self.scope.value, call.args)], strict=False))
        arguments |= {each.arg: self.scope.value(each.value) for each in call.keywords if each.arg}
        return [
            operand
            for node in ast.walk(definition)
            if isinstance(node, ast.Return) and node.value is not None
            for operand in SourceReader(
                Scope.inside(function, node.lineno, arguments), self.source, self.depth + 4
            ).result(node.value)
        ]

    def _device_asked(self, call: ast.Call) -> torch.device | None:
        asked = next((self.scope.value(each.value) for each in call.keywords if each.arg == "device"), None)
        if asked is None:
            return CPU if all(each.arg for each in call.keywords) else None
        return torch.device(asked) if type(asked) in (str, type(CPU)) else None

    def _only_casts(self, call: ast.Call) -> bool:
        arguments = [*call.args, *(each.value for each in call.keywords)]
        return bool(arguments) and all(
            name_of(each) == "dtype" or type(self.scope.value(each)) is torch.dtype for each in arguments
        )

    def _site(self, node: ast.expr) -> Location:
        return replace(self.scope.location, line=node.lineno)


def name_of(node: ast.AST) -> str:
    """The last name in `torch.nn.functional.linear`."""
    return str(getattr(node, "attr", getattr(node, "id", "")))


def _is_factory(callee: object, name: str) -> bool:
    callee = inspect.unwrap(callee) if type(callee) is FunctionType else callee
    return any(callee is each for each in factories()) or (
        name in _OTHER_FACTORIES and callee is inspect.unwrap(getattr(torch, name))
    )


def _parts(node: ast.AST, with_indices: bool) -> list[ast.expr]:
    match node:
        case ast.Subscript(value=value) if not with_indices:
            return [value]  # An index may be on the CPU.
        case ast.IfExp(body=body, orelse=other):
            return [body, other]
        case ast.Call(func=func, args=args, keywords=keywords):
            receiver = func.value if isinstance(func, ast.Attribute) else func
            return [receiver, *args, *(each.value for each in keywords)]
        case ast.Raise():
            return []
        case ast.ListComp(elt=element, generators=generators):
            return [element, *(each.iter for each in generators)]
        case ast.stmt():
            own = set(own_nodes(node))
            children: Iterable[ast.AST] = (child for child in ast.iter_child_nodes(node) if child in own)
        case _:
            children = ast.iter_child_nodes(node)
    return [child for child in children if isinstance(child, ast.expr)]


def _held_in(value: Any, variable: str | None) -> Iterator[OperandSource]:
    """A tensor, or those in a container or a helper such as a distribution. A module is no operand."""
    if is_a(value, Tensor):
        yield OperandSource(device_of(value), value, variable)
    elif not is_a(value, nn.Module | ModuleType | type | FunctionType | str | int | float):
        yield from (OperandSource(device_of(each.value), each.value) for each in ModelIndex(value).tensors)
