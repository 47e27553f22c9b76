"""Reads, in the source, which statement makes a variable keep more, and whether another makes it let go."""

import ast
import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum

from torchstray.analysis.source import enclosing, function_at, spans, tree_of
from torchstray.report.finding import Location

_ADDS = frozenset({"add", "append", "appendleft", "extend", "insert", "push", "put", "setdefault", "update"})
_REMOVES = frozenset({"clear", "pop", "popitem", "popleft", "remove", "reset"})


class Certainty(IntEnum):
    ASSIGNS = 0
    FEEDS_ITSELF = 1
    """As in `hidden = cell(x, hidden)`."""
    ADDS = 2


@dataclass(frozen=True)
class KeepingLine:
    location: Location
    target: str
    """As the statement spells it."""
    certainty: Certainty
    remedy: str
    may_be_bounded: bool


def keeping_line(
    name: str, files: Sequence[str], loop: Location | None, *, keeps_graph: bool
) -> KeepingLine | None:
    """For a variable or an attribute called `name`. Of equals, one inside the `loop` is preferred."""
    body = next((node for node in reversed(enclosing(loop)) if isinstance(node, ast.For | ast.While)), None)
    found = [
        (
            certainty,
            bool(loop and body and file == loop.file and spans(body, node.lineno)),
            file,
            node,
            target,
        )
        for file in files
        for node in ast.walk(tree_of(file) or ast.Pass())
        if isinstance(node, ast.stmt)
        for target, certainty in _writes(node)
        if _name_in(target) == name
    ]
    found = [each for each in found if each[0] > Certainty.ASSIGNS or each[1]]
    if not found:
        return None
    certainty, is_in_loop, file, statement, target = max(found, key=lambda each: each[:2])
    location = Location(file, statement.lineno)
    scope = body if is_in_loop else _innermost_scope(location)
    may_be_bounded = _is_guarded(location, scope) or _has_reused_key(statement, scope)
    may_be_bounded |= scope is not None and _lets_go(scope, name, statement)
    remedy = _remedy(statement, target, keeps_graph)
    return KeepingLine(location, ast.unparse(target), certainty, remedy, may_be_bounded)


def _writes(statement: ast.stmt) -> Iterator[tuple[ast.expr, Certainty]]:
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(target, method))) if method in _ADDS:
            yield target, Certainty.ADDS
        case ast.AugAssign(target) | ast.Assign([ast.Subscript(target)]):
            yield target, Certainty.ADDS
        case ast.Assign(targets, value):
            read = {ast.unparse(node) for node in ast.walk(value) if isinstance(node, ast.expr)}
            for target in (each for whole in targets for each in getattr(whole, "elts", [whole])):
                yield target, Certainty.FEEDS_ITSELF if ast.unparse(target) in read else Certainty.ASSIGNS


def _name_in(target: ast.expr) -> str | None:
    while isinstance(target, ast.Subscript):
        target = target.value
    return getattr(target, "id", None) or getattr(target, "attr", None)


def _innermost_scope(location: Location) -> ast.stmt | None:
    loops = (node for node in reversed(enclosing(location)) if isinstance(node, ast.For | ast.While))
    return next(loops, None) or function_at(location)


def _lets_go(scope: ast.stmt, name: str, keeping: ast.stmt) -> bool:
    for node in ast.walk(scope):
        match node:
            case ast.Call(ast.Attribute(target, method)) if method in _REMOVES and _name_in(target) == name:
                return True
            case ast.Delete(targets) if name in map(_name_in, targets):
                return True
            case ast.Assign(_, value) if name in (_name_in(target) for target, _ in _writes(node)):
                is_trimmed = any(isinstance(part, ast.Slice) for part in ast.walk(value))
                if node is not keeping or is_trimmed:
                    return True
    return False


def _is_guarded(location: Location, scope: ast.stmt | None) -> bool:
    """As by `if len(cache) < 100`, or `if key not in cache`."""
    tests = (
        node.test
        for node in enclosing(location)
        if isinstance(node, ast.If) and scope is not None and node.lineno > scope.lineno
    )
    limits = (ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.In, ast.NotIn)
    return any(isinstance(node, limits) for test in tests for node in ast.walk(test))


def _has_reused_key(statement: ast.stmt, scope: ast.stmt | None) -> bool:
    """Only the loop's own variable is known to be a new key each time."""
    match statement:
        case ast.Assign([ast.Subscript(_, key)]):
            counters = ast.walk(scope.target) if isinstance(scope, ast.For) else ()
            return ast.unparse(key) not in {node.id for node in counters if isinstance(node, ast.Name)}
    return False


def _remedy(statement: ast.stmt, target: ast.expr, keeps_graph: bool) -> str:
    changed = copy.deepcopy(statement)
    match changed:
        case ast.Expr(ast.Call(args=[*_, kept]) as call):
            call.args[-1] = _released(kept, "detach", "cpu")
        case ast.Assign([ast.Subscript()], kept):
            changed.value = _released(kept, "detach", "cpu")
        case ast.AugAssign(value=kept):
            changed.value = _released(kept, *(["detach"] if keeps_graph else ["detach", "cpu"]))
        case _ if keeps_graph:
            name = ast.unparse(target)
            return f"{name} = {name}.detach()  # after this line, or after `backward` if that needs the graph"
    if ast.dump(changed) == ast.dump(statement):
        return "# Keep a copy on the CPU, with `.detach().cpu()`, or drop what is no longer needed."
    return ast.unparse(changed)


def _released(value: ast.expr, *methods: str) -> ast.expr:
    """`value.detach().cpu()`. Of a container, only a sole item is known to be the tensor."""
    match value:
        case ast.List([item]):
            return ast.List([_released(item, *methods)])
        case ast.List() | ast.Tuple() | ast.Dict() | ast.ListComp() | ast.DictComp() | ast.GeneratorExp():
            return value
        case ast.Call(ast.Attribute(tensor, "detach"), []):
            value = tensor
    for method in methods:
        value = ast.Call(ast.Attribute(value, method), [], [])
    return value
