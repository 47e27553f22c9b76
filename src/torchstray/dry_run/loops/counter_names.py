"""Tells from the source which expressions may be counters. Whether one really counts shows as it runs."""

import ast
import re
from collections.abc import Iterator

from torchstray.dry_run.loops.sites import CounterKind, Improvement

_PROGRESS = re.compile(
    r"(^|_)(step|timestep|iter|iteration|itr|it|epoch|update|episode|frame)s?(_?(num|id|idx|index|i|no|count|cnt|done))?$"
    r"|^(batch|epoch)_?(idx|index|id|i|num|nb)$|^batches_done$|^(n|num)_calls$",
    re.IGNORECASE,
)
_PATIENCE = re.compile(r"patien|bad_?epoch|improv|stall|plateau|trigger|early|^(es_|stop_)?counter$")
_LIMIT = re.compile(r"bad|wait|stop|fail|retr|error|since|elapsed|time(?!step)")
_BEST = re.compile(
    r"best|^(min|max|lowest|highest)_?(val|valid|test|eval|dev)?_?(loss|acc|score|err|reward)", re.I
)
_TALLIES = ((CounterKind.PATIENCE, _PATIENCE), (CounterKind.LIMIT, _LIMIT), (CounterKind.PROGRESS, _PROGRESS))
_CLOCKS = ("time", "perf_counter", "monotonic")
_COUNTING_CALLS = ("range", "trange", "enumerate", "count")
_RESIZING = ("append", "appendleft", "insert", "pop", "popleft", "popitem")
_ORDER = (CounterKind.LIMIT, CounterKind.PATIENCE, CounterKind.PROGRESS, CounterKind.TALLY, CounterKind.SIZE)

Scope = ast.Module | ast.FunctionDef


class CounterNames:
    """The counters that one function, or the top level of a file, can see."""

    def __init__(self, scope: Scope, key: str, outer: "CounterNames | None" = None) -> None:
        self._key, self._outer = key, outer
        self._top: CounterNames = outer._top if outer else self
        self._kinds: dict[str, CounterKind] = {}
        nodes = list(_own_nodes(scope))
        shared = {
            name for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names
        }
        self._locals = {name for node in nodes if (name := _bound_name(node))} - shared
        # An attribute is counted in one method and tested in another.
        for node in ast.walk(scope) if outer is None else ():
            if not isinstance(_counted_in(node), ast.Name):
                self._note_tally(node)
        for node in nodes:
            self._note(node)

    def describe(self, node: ast.expr) -> tuple[str, str] | None:
        """The key and the kind of the counter that `node` may be."""
        if (kind := self.kind_of(node)) is None:
            return None
        names = (each.id for each in ast.walk(node) if isinstance(each, ast.Name) and each.id != "self")
        owner = self._owner_of(next(names, "")) if not isinstance(node, ast.Attribute) else self._top
        return f"{owner._key}:{ast.unparse(node)}", kind.value

    def kind_of(self, node: ast.expr) -> CounterKind | None:
        match node:
            case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.Div() | ast.FloorDiv(), right):
                kinds = self.kind_of(left), self.kind_of(right)
                return next((kind for kind in _ORDER if kind in kinds), None)
            case ast.Call(ast.Name("int" | "float"), [inner]) | ast.Call(ast.Attribute(inner, "item"), []):
                return self.kind_of(inner)
            case ast.Call(ast.Name("len"), [_]):
                return CounterKind.SIZE
            case ast.Call(ast.Name(name) | ast.Attribute(_, name), []) if name in _CLOCKS:
                return CounterKind.LIMIT
        name = _name_of(node) or ""
        owner = self._owner_of(name) if isinstance(node, ast.Name) else self._top
        return owner._kinds.get(name) or (CounterKind.PROGRESS if _PROGRESS.search(name) else None)

    def _owner_of(self, name: str) -> "CounterNames":
        return self if name in self._locals or self._outer is None else self._outer._owner_of(name)

    def _note(self, node: ast.AST) -> None:
        match node:
            case _ if _counted_in(node):
                self._note_tally(node)
            case ast.For(target, iterable) if any(map(_is_counting_call, ast.walk(iterable))):
                first = target.elts[0] if isinstance(target, ast.Tuple) and target.elts else target
                if isinstance(first, ast.Name):
                    self._kinds[first.id] = CounterKind.PROGRESS
            case ast.Assign([ast.Name(name)], ast.BinOp() as value) if kind := self.kind_of(value):
                self._kinds.setdefault(name, kind)

    def _note_tally(self, node: ast.AST) -> None:
        if (target := _counted_in(node)) and (name := _name_of(target)):
            owner = self._owner_of(name) if isinstance(target, ast.Name) else self._top
            owner._kinds[name] = next(
                (kind for kind, pattern in _TALLIES if pattern.search(name)), CounterKind.TALLY
            )


def _counted_in(node: ast.AST) -> ast.expr | None:
    """The `x` of `x += 1` or `x = x + 1`."""
    match node:
        case ast.AugAssign(target, ast.Add() | ast.Sub()):
            return target
        case ast.Assign([target], ast.BinOp(left, ast.Add() | ast.Sub())) if _name_of(target) == _name_of(
            left
        ):
            return target
    return None


def improvement_in(statement: ast.If | None) -> Improvement:
    """For a comparison with the best result that is the test of `statement`, or stands alone."""
    if statement is None:
        return Improvement(answer=True, has_patience=False)
    then, otherwise = (any(map(_counts_patience, each)) for each in (statement.body, statement.orelse))
    targets = (each for node in statement.orelse if isinstance(node, ast.Assign) for each in node.targets)
    return Improvement(not then and not any(map(is_best_so_far, targets)), then or otherwise)


def _counts_patience(statement: ast.stmt) -> bool:
    target = _counted_in(statement)
    return target is not None and bool(_PATIENCE.search(_name_of(target) or ""))


def guards_a_container(node: ast.If) -> bool:
    """Whether it is like `if len(items) < capacity: items.append(x)`, which only the true size may answer."""
    tested = {ast.unparse(each) for each in ast.walk(node.test) if isinstance(each, ast.expr)}
    for statement in (*node.body, *node.orelse):
        match statement:
            case ast.AugAssign(changed, ast.Add(), ast.Constant(1)) if ast.unparse(changed) in tested:
                return not _PROGRESS.search(_name_of(changed) or "")
            case ast.Expr(ast.Call(ast.Attribute(changed, method))) if method in _RESIZING:
                if f"len({ast.unparse(changed)})" in tested:
                    return True
    return False


def is_best_so_far(node: ast.expr) -> bool:
    """Whether it is like `best_loss`, or `self.best - delta`."""
    node = node.left if isinstance(node, ast.BinOp) else node
    name = _name_of(node) or ""
    return bool(_BEST.search(name)) and not _PROGRESS.search(name)


def _name_of(node: ast.expr) -> str | None:
    match node:
        case ast.Name(name) | ast.Attribute(_, name) | ast.Subscript(_, ast.Constant(str(name))):
            return name
    return None


def _bound_name(node: ast.AST) -> str | None:
    match node:
        case ast.Name(name, ast.Store()) | ast.arg(name):
            return name
    return None


def _is_counting_call(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and _name_of(node.func) in _COUNTING_CALLS


def _own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    """In the order of the source, and without the functions inside."""
    pending = list(ast.iter_child_nodes(scope))[::-1]
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            pending += list(ast.iter_child_nodes(node))[::-1]
