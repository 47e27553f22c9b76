"""What a class's source says about its attributes: which lines set them, and when those run."""

import ast
import functools
import inspect
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType

from torch import nn

from torchstray.analysis.source import Function, is_memoised, tree_of
from torchstray.report.finding import Location
from torchstray.rules.names import FORWARD_PASSES

_REGISTRARS = frozenset({"register_buffer", "register_parameter", "register_module", "add_module"})
_FILLERS = frozenset({"append", "extend", "insert", "add", "update", "setdefault"})
_EMPTY_CALLS = frozenset({"list", "dict", "set", "deque", "OrderedDict", "defaultdict"})


@dataclass(frozen=True)
class Store:
    """A statement that sets or fills an attribute."""

    chain: tuple[str, ...]
    """`self.a[0].b = ...` gives `("a", "b")`. Each is a pattern, since a name can be an f-string."""
    location: Location
    statement: ast.stmt
    value: ast.expr | None
    method: str | None
    """None in the body of the class."""
    fills: bool = False
    """Whether it puts something into the attribute, and leaves the attribute itself."""

    def leads_to(self, names: tuple[str, ...]) -> bool:
        return len(self.chain) <= len(names) and all(map(re.fullmatch, self.chain, names))

    @property
    def is_placeholder(self) -> bool:
        """`None`, or a container with nothing in it yet."""
        match self.value:
            case ast.Constant() | ast.List(elts=[]) | ast.Tuple(elts=[]) | ast.Dict(keys=[]):
                return True
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=args):
                return name in _EMPTY_CALLS and (not args or name == "defaultdict")
        return False


@dataclass(frozen=True)
class ClassSource:
    """A class together with those of its bases whose source can be found."""

    stores: tuple[Store, ...]
    methods: dict[str, tuple[Location, Function]]
    computing: frozenset[str]
    """The methods that a call of an instance can reach."""


def source_of(kind: type) -> ClassSource:
    return _read(tuple(filter(None, (_definition(base) for base in kind.__mro__ if base is not nn.Module))))


@functools.lru_cache(maxsize=256)
def _read(definitions: tuple[tuple[str, ast.ClassDef], ...]) -> ClassSource:
    functions = [
        (file, node) for file, kind in definitions for node in kind.body if isinstance(node, Function)
    ]
    return ClassSource(
        stores=tuple(store for file, kind in definitions for store in _class_stores(file, kind)),
        methods={node.name: (Location(file, node.lineno), node) for file, node in reversed(functions)},
        computing=_reachable([node for _, node in functions]),
    )


def _definition(kind: type) -> tuple[str, ast.ClassDef] | None:
    # A method's code knows its file even where the class's module is not importable, as in a notebook.
    code = next(_own_code(kind), None)
    file = code.co_filename if code else getattr(sys.modules.get(kind.__module__), "__file__", None)
    tree = tree_of(file) if file else None
    if file is None or tree is None:
        return None
    named = _classes_by_name(tree).get(kind.__name__, [])
    started = [node for node in named if code is None or node.lineno <= code.co_firstlineno]
    return (file, max(started, key=lambda node: node.lineno)) if started else None


def _own_code(kind: type) -> Iterator[CodeType]:
    for member in vars(kind).values():
        if type(member) is FunctionType:
            code = getattr(inspect.unwrap(member), "__code__", None)
            if code and code.co_qualname.startswith(f"{kind.__qualname__}."):
                yield code


@functools.lru_cache(maxsize=32)
def _classes_by_name(tree: ast.Module) -> dict[str, list[ast.ClassDef]]:
    found: dict[str, list[ast.ClassDef]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef):
            found.setdefault(node.name, []).append(node)
    return found


def _reachable(functions: list[Function]) -> frozenset[str]:
    reached, before = set(FORWARD_PASSES), 0
    while len(reached) > before:
        before = len(reached)
        for function in [function for function in functions if function.name in reached]:
            reached |= {node.attr for node in ast.walk(function) if isinstance(node, ast.Attribute)}
    return frozenset(reached - {"__init__"})


def _class_stores(file: str, kind: ast.ClassDef) -> Iterator[Store]:
    for member in kind.body:
        location = Location(file, member.lineno)
        match member:
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                yield Store((name,), location, member, value, None)
            case ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value):
                yield Store((name,), location, member, value, None)
            case ast.FunctionDef(name=name, args=ast.arguments(args=[ast.arg(arg=receiver), *_])):
                if is_memoised(member):
                    yield Store((name,), location, member, None, name)
                for statement in ast.walk(member):
                    if isinstance(statement, ast.stmt):
                        yield from _stores_in(statement, file, receiver, name)


def _stores_in(statement: ast.stmt, file: str, receiver: str, method: str | None) -> Iterator[Store]:
    """The stores that one statement makes below the variable `receiver`."""
    for target, name, value, fills in _writes(statement):
        chain = _chain(target, receiver)
        if chain is not None and (chain := (*chain, *name)):
            yield Store(chain, Location(file, statement.lineno), statement, value, method, fills)


def _writes(statement: ast.stmt) -> Iterator[tuple[ast.expr, tuple[str, ...], ast.expr | None, bool]]:
    """The object written to, a last name that is given as a string, the value, and whether it only fills."""
    match statement:
        case ast.Assign(targets=[ast.Subscript(ast.Attribute(target, "__dict__"), name)], value=value):
            yield target, (_pattern(name),), value, False
        case ast.Assign(targets=targets, value=value):
            for target in targets:
                for part, assigned in _unpacked(target, value):
                    yield part, (), assigned, isinstance(part, ast.Subscript)
        case ast.AnnAssign(target=target, value=ast.expr() as value):
            yield target, (), value, False
        case ast.AugAssign(target=target, value=value):
            yield target, (), value, True
        case ast.Expr(
            ast.Call(ast.Name("setattr") | ast.Attribute(attr="__setattr__"), [target, name, value])
        ):
            yield target, (_pattern(name),), value, False
        case ast.Expr(ast.Call(func=ast.Attribute(value=target, attr=method), args=[first, *rest])):
            if method in _REGISTRARS:
                yield target, (_pattern(first),), next(iter(rest), None), False
            elif method in _FILLERS:
                yield target, (), [first, *rest][-1], True


def _unpacked(target: ast.expr, value: ast.expr) -> Iterable[tuple[ast.expr, ast.expr | None]]:
    if not isinstance(target, ast.Tuple | ast.List):
        return [(target, value)]
    if isinstance(value, ast.Tuple | ast.List) and len(value.elts) == len(target.elts):
        return zip(target.elts, value.elts, strict=True)
    return [(part, None) for part in target.elts]


def _chain(node: ast.expr, receiver: str) -> tuple[str, ...] | None:
    names: list[str] = []
    while isinstance(node, ast.Attribute | ast.Subscript):
        if isinstance(node, ast.Attribute) and node.attr != "data":
            names.append(node.attr)
        node = node.value
    return tuple(reversed(names)) if isinstance(node, ast.Name) and node.id == receiver else None


def _pattern(name: ast.expr) -> str:
    match name:
        case ast.Constant(value=str(text)):
            return re.escape(text)
        case ast.JoinedStr(values=parts):
            return "".join(map(_pattern, parts))
        case ast.BinOp(left=left, op=ast.Add(), right=right):
            return _pattern(left) + _pattern(right)
    return ".+"
