"""What a frame, live or stopped by an error, is evaluating, and its variables. No code of the user's runs."""

import ast
import inspect
import itertools
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import CodeType, FrameType, FunctionType, MemberDescriptorType, TracebackType
from typing import Any, Self

from torch import Tensor, nn

from torchstray.analysis.source import binding_of, own_nodes, statement_at
from torchstray.analysis.stack import location_of, variables_of
from torchstray.compat.frames import is_ours
from torchstray.compat.modules import own_buffers, own_children, own_parameters
from torchstray.report.finding import Location
from torchstray.state.tags import device_of, instruction_of

UNKNOWN: Any = object()


@dataclass(frozen=True, eq=False)
class StoppedFrame:
    """Reads like a frame. The real one has since run its `finally` and `except` blocks, and left the line."""

    entry: TracebackType

    def __getattr__(self, name: str) -> Any:
        return getattr(self.entry.tb_frame, name)

    @property
    def f_lineno(self) -> int:
        return self.entry.tb_lineno

    @property
    def f_lasti(self) -> int:
        return self.entry.tb_lasti


def stack_of(error: BaseException) -> list[FrameType]:
    """Innermost first, each frame once: one that raises the error again is in the traceback twice."""
    stopped: dict[FrameType, Any] = {}
    entry = error.__traceback__
    while entry is not None:
        if not is_ours(entry.tb_frame.f_code.co_filename):
            stopped[entry.tb_frame] = StoppedFrame(entry)
        entry = entry.tb_next
    return list(reversed(stopped.values()))


def failing_node(frame: FrameType) -> ast.AST | None:
    """The expression that the frame is evaluating, or else its statement. None if there is no source."""
    return node_at(frame.f_code, frame.f_lasti)


def node_at(code: CodeType, offset: int) -> ast.AST | None:
    """The expression that an instruction evaluates, or else its statement."""
    positions = itertools.islice(code.co_positions(), max(offset, 0) // 2, None)
    line, end_line, column, end_column = next(positions, (None,) * 4)
    statement = statement_at(Location(code.co_filename, line or code.co_firstlineno))
    if statement is None:
        return None
    nodes = [node for node in own_nodes(statement) if isinstance(node, ast.expr)]
    # A call that is chained on a later line starts at the method's name, so only its end is sure.
    ending = [node for node in nodes if (node.end_lineno, node.end_col_offset) == (end_line, end_column)]
    exact = (node for node in ending if (node.lineno, node.col_offset) == (line, column))
    calls = (node for node in reversed(ending) if isinstance(node, ast.Call))
    found = next(itertools.chain(exact, calls), statement)
    return statement if isinstance(getattr(found, "ctx", None), ast.Store) else found


def node_that_made(tensor: Tensor) -> ast.expr | None:
    """The expression whose result the tensor is, or is a view of, if a simulation saw it made."""
    instruction = instruction_of(tensor)
    node = node_at(*instruction) if instruction else None
    return node if isinstance(node, ast.expr) else None


@dataclass(frozen=True)
class Scope:
    """A function at one of its lines."""

    location: Location
    variables: Mapping[str, Any]
    globals: Mapping[str, Any]
    local_names: frozenset[str]
    """Empty at the top level of a file."""

    @classmethod
    def of(cls, frame: FrameType) -> Self:
        code = frame.f_code
        names = frozenset({*code.co_varnames, *code.co_cellvars})
        return cls(location_of(frame), variables_of(frame), frame.f_globals, names)

    @classmethod
    def inside(cls, function: FunctionType, line: int, arguments: Mapping[str, Any]) -> Self:
        """Of a call that has returned, so only its arguments are known."""
        code = function.__code__
        names = frozenset({*code.co_varnames, *code.co_cellvars})
        return cls(Location(code.co_filename, line), arguments, function.__globals__, names)

    def assignment(self, name: str) -> tuple[ast.expr, Self] | None:
        """What a local variable was last given, and the scope at that line, where its value is not known."""
        before = replace(self.location, line=self.location.line - 1)
        site = binding_of(name, before) if name in self.local_names else None
        if site is None or (value := assigned_to(name, statement_at(site))) is None:
            return None
        others = {key: held for key, held in self.variables.items() if key != name}
        return value, replace(self, location=site, variables=others)

    def value(self, node: ast.expr) -> Any:
        """UNKNOWN for whatever would have to be computed."""
        match node:
            case ast.Constant(value=value):
                return value
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int(number))):
                return -number
            case ast.Name(id=name):
                outer = UNKNOWN if name in self.local_names else self.globals.get(name, UNKNOWN)
                return self.variables.get(name, outer)
            case ast.Attribute(value=holder, attr=name):
                return _attribute(self.value(holder), name)
            case ast.Subscript(value=holder, slice=key):
                return _item(self.value(holder), self.value(key))
        return UNKNOWN


def is_a(value: object, kind: Any) -> bool:
    """`isinstance` would read `__class__`, which a proxy can turn into a property."""
    return issubclass(type(value), kind)


def assigned_to(name: str, statement: ast.stmt | None) -> ast.expr | None:
    """The expression that the variable's value is, or is a part of."""
    match statement:
        case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
            pairs = zip(targets, values, strict=False)
            return next((value for target, value in pairs if getattr(target, "id", None) == name), None)
        case ast.Assign(value=value) | ast.AnnAssign(value=ast.expr() as value) | ast.For(iter=value):
            return value
    return None


def _attribute(holder: Any, name: str) -> Any:
    if holder is UNKNOWN:
        return UNKNOWN
    if is_a(holder, Tensor) and name == "device":
        return device_of(holder)
    if is_a(holder, nn.Module):
        for table in (own_parameters(holder), own_buffers(holder), own_children(holder)):
            if name in table:
                return table[name]
    found = inspect.getattr_static(holder, name, UNKNOWN)
    if type(found) is MemberDescriptorType and not is_a(holder, type):
        try:
            return found.__get__(holder)
        except AttributeError:  # An empty slot.
            return UNKNOWN
    if is_a(holder, tuple) and name in (fields := inspect.getattr_static(holder, "_fields", ())):
        return _item(holder, fields.index(name))
    return UNKNOWN if inspect.isdatadescriptor(found) else found


def _item(holder: Any, key: Any) -> Any:
    if type(key) not in (int, str):
        return UNKNOWN
    if is_a(holder, nn.Module):
        members = {**own_children(holder), **own_parameters(holder)}
        holder = members if type(key) is str else list(members.values())
    for kind in (dict, list, tuple, deque):
        if is_a(holder, kind):
            try:
                return dict.get(holder, key, UNKNOWN) if kind is dict else kind.__getitem__(holder, key)
            except (IndexError, TypeError):
                break
    return UNKNOWN
