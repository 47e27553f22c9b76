"""The running program's source, to turn a line number into a statement."""

import ast
import functools
import linecache
import re
import warnings
from collections.abc import Collection, Iterator

from torchstray.compat.parsing import parse
from torchstray.report.finding import Location
from torchstray.rules.names import TENSOR_MOVES
from torchstray.rules.remedies import called_name

Function = ast.FunctionDef | ast.AsyncFunctionDef

_BROAD_HANDLERS = frozenset({"Exception", "BaseException"})
_LONGEST_PROBE = 2


def tree_of(file: str) -> ast.Module | None:
    """Parse a file, or a notebook's cell, which `linecache` also knows."""
    return _parse("".join(linecache.getlines(file)))


@functools.lru_cache(maxsize=32)
def _parse(text: str) -> ast.Module | None:
    with warnings.catch_warnings(action="ignore"):
        try:
            return parse(text)
        except (SyntaxError, ValueError, RecursionError):
            return None


def enclosing(location: Location | None) -> list[ast.stmt]:
    """The statements that span the line, outermost first."""
    found: list[ast.stmt] = []
    node: ast.AST | None = tree_of(location.file) if location else None
    while location and node:
        node = next((child for child in _statements(node) if spans(child, location.line)), None)
        if node:
            found.append(node)
    return found


def spans(statement: ast.stmt, line: int) -> bool:
    return statement.lineno <= line <= (statement.end_lineno or statement.lineno)


def _statements(node: ast.AST) -> Iterator[ast.stmt]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield child
        elif isinstance(child, ast.ExceptHandler | ast.match_case):
            yield from _statements(child)


def statement_at(location: Location | None) -> ast.stmt | None:
    return next(reversed(enclosing(location)), None)


def function_at(location: Location | None) -> Function | None:
    return next((node for node in reversed(enclosing(location)) if isinstance(node, Function)), None)


def is_memoised(function: Function) -> bool:
    return any("cache" in ast.unparse(decorator) for decorator in function.decorator_list)


def own_nodes(statement: ast.stmt) -> Iterator[ast.AST]:
    """The parts of a statement, without the bodies of a compound one."""
    for child in ast.iter_child_nodes(statement):
        if not isinstance(child, ast.stmt | ast.ExceptHandler | ast.match_case):
            yield from ast.walk(child)


def calls_in(statement: ast.stmt | None) -> list[ast.Call]:
    """The calls among a statement's own parts, outermost first."""
    return [node for node in own_nodes(statement) if isinstance(node, ast.Call)] if statement else []


def calls_to(names: Collection[str], file: str) -> list[tuple[Location, ast.Call]]:
    """The file's calls of a function or class with one of these names."""
    tree = tree_of(file)
    calls = (node for node in (ast.walk(tree) if tree else ()) if isinstance(node, ast.Call))
    return [(Location(file, call.lineno), call) for call in calls if called_name(call) in names]


def names_read_at(location: Location) -> list[str]:
    statement = statement_at(location)
    nodes = own_nodes(statement) if statement else ()
    return [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)]


def binding_of(name: str, before: Location) -> Location | None:
    """The last line up to `before`, in the same function, that assigns the variable."""
    return next(iter(bindings_of(name, before)), None)


def bindings_of(name: str, before: Location) -> list[Location]:
    """All such lines, the last first."""
    scope = function_at(before) or tree_of(before.file)
    lines = {line for line in _bindings(scope, name) if line <= before.line} if scope else ()
    return [Location(before.file, line) for line in sorted(lines, reverse=True)]


def outer_binding(name: str, location: Location) -> Location | None:
    """The line that gives a default argument, a closure's variable or a global its value."""
    functions = [node for node in reversed(enclosing(location)) if isinstance(node, Function)]
    if functions and name in defaulted_arguments(location):
        return Location(location.file, functions[0].lineno)
    scopes = filter(None, (*functions, tree_of(location.file)))
    return next((Location(location.file, line) for scope in scopes for line in _bindings(scope, name)), None)


def only_global_binding(name: str, location: Location) -> Location | None:
    """The line that assigns a global which the function at `location` reads, if no other line does."""
    tree, functions = tree_of(location.file), [e for e in enclosing(location) if isinstance(e, Function)]
    parts = (node for function in functions for node in ast.walk(function.args))
    if tree is None or name in (getattr(node, "arg", None) for node in parts):
        return None
    lines = [line for scope in (*functions, tree) for line in _bindings(scope, name)]
    bound = Location(location.file, lines[0]) if len(lines) == 1 else None
    return bound if functions and function_at(bound) is None else None


def mentions(text: str, file: str) -> bool:
    """Whether the file has this string as a literal."""
    tree = tree_of(file)
    return any(getattr(node, "value", None) == text for node in (ast.walk(tree) if tree else ()))


def defaulted_arguments(location: Location) -> list[str]:
    """The arguments of the function at `location` whose default is more than a literal such as `None`."""
    function = function_at(location)
    pairs = (
        zip(reversed(function.args.args), reversed(function.args.defaults), strict=False) if function else ()
    )
    return [argument.arg for argument, default in pairs if not isinstance(default, ast.Constant)]


def _bindings(scope: ast.AST, name: str) -> Iterator[int]:
    for statement in _statements(scope):
        if isinstance(statement, Function | ast.ClassDef | ast.AugAssign):
            continue
        for node in own_nodes(statement):
            if isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store):
                yield statement.lineno
        yield from _bindings(statement, name)


def first_assignment(target: str, file: str) -> Location | None:
    """The first line whose target matches this pattern."""
    tree = tree_of(file)
    lines = (
        node.lineno
        for node in (ast.walk(tree) if tree else ())
        if isinstance(node, ast.Assign) and re.fullmatch(target, ast.unparse(node.targets[0]))
    )
    return Location(file, line) if (line := min(lines, default=0)) else None


def is_read_after_construction(name: str, file: str) -> bool:
    """Whether code outside `__init__` uses an attribute of this name, or may by `getattr`."""
    tree = tree_of(file)
    pending: list[ast.AST] = [tree] if tree else []
    while pending:
        match pending.pop():
            case ast.Attribute(attr=word) | ast.Constant(word) if word == name:
                return True
            case ast.FunctionDef(name="__init__") as constructor:
                inner = (node for part in constructor.body for node in ast.walk(part))
                pending += (node for node in inner if isinstance(node, ast.Lambda | Function))
            case node:
                pending += ast.iter_child_nodes(node)
    return tree is None


def assignments_to(path: str, file: str) -> list[Location]:
    """The lines that assign `something.path`, or its `.data`."""
    tree = tree_of(file)
    return [
        Location(file, node.lineno)
        for node in (ast.walk(tree) if tree else ())
        if isinstance(node, ast.Assign)
        and re.sub(r"\[(\d+)]", r".\1", ast.unparse(node.targets[0]))
        .removesuffix(".data")
        .endswith(f".{path}")
    ]


def data_assignments(file: str) -> list[tuple[Location, ast.Assign]]:
    """The statements of the form `something.data = value`."""
    tree = tree_of(file)
    return [
        (Location(file, node.lineno), node)
        for node in (ast.walk(tree) if tree else ())
        if isinstance(node, ast.Assign) and getattr(node.targets[0], "attr", "") == "data"
    ]


def dropped_move_at(location: Location | None) -> ast.Call | None:
    """A `tensor.to(...)` that is a statement of its own, or whose result goes to a name that ends unread."""
    tree = tree_of(location.file) if location else None
    return _dropped_moves(tree).get(location.line) if location and tree else None


@functools.lru_cache(maxsize=32)
def _dropped_moves(tree: ast.Module) -> dict[int, ast.Call]:
    return {
        line: call
        for scope in ast.walk(tree)
        for statement in _statements(scope)
        if (call := _unread_move(statement, scope))
        for line in range(statement.lineno, (statement.end_lineno or statement.lineno) + 1)
    }


def _unread_move(statement: ast.stmt, scope: ast.AST) -> ast.Call | None:
    match statement:
        case ast.Expr(ast.Tuple([value, *_]) | ast.ListComp(value) | value):
            pass
        case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(ast.Name(same))) as value) if name == same:
            if not _ends_unread(name, statement, scope):
                return None
        case _:
            return None
    return value if isinstance(value, ast.Call) and getattr(value.func, "attr", "") in TENSOR_MOVES else None


def _ends_unread(name: str, statement: ast.stmt, scope: ast.AST) -> bool:
    """Whether a loop's variable or an argument is not read again, so its source keeps the old tensor."""
    if not isinstance(scope, ast.For | Function):
        return False
    later = (node for other in scope.body if other.lineno > statement.lineno for node in ast.walk(other))
    is_bound = any(
        name in (getattr(node, "id", None), getattr(node, "arg", None))
        for node in ast.walk(scope.target if isinstance(scope, ast.For) else scope.args)
    )
    return is_bound and not any(isinstance(node, ast.Name) and node.id == name for node in later)


def reads_attribute(node: ast.AST | None, name: str) -> bool:
    return node is not None and any(
        isinstance(part, ast.Attribute) and part.attr == name and isinstance(part.value, ast.Name)
        for part in ast.walk(node)
    )


@functools.lru_cache(maxsize=256)
def is_probe(location: Location, error: str) -> bool:
    """Whether the line is tried on purpose, with a fallback for the error of this name: `try: t.numpy()`."""
    *_, guard, statement = [None, None, *enclosing(location)]
    if not isinstance(guard, ast.Try) or statement not in guard.body or len(guard.body) > _LONGEST_PROBE:
        return False
    return any(_recovers(handler, error) for handler in guard.handlers)


def is_caught(location: Location, error: str) -> bool:
    """Whether a `try` around the line, in its own function, recovers from the error of this name."""
    for statement in reversed(enclosing(location)):
        if isinstance(statement, Function):
            break
        is_tried = isinstance(statement, ast.Try) and any(spans(s, location.line) for s in statement.body)
        if is_tried and any(_recovers(handler, error) for handler in getattr(statement, "handlers", ())):
            return True
    return False


def _recovers(handler: ast.ExceptHandler, error: str) -> bool:
    if any(isinstance(node, ast.Raise) for node in ast.walk(handler)):
        return False
    if handler.type is None:
        return True
    caught = {node.id for node in ast.walk(handler.type) if isinstance(node, ast.Name)}
    return error in caught or not caught.isdisjoint(_BROAD_HANDLERS)
