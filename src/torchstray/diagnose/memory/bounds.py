"""Reads, in the source, whether a variable that has grown so far may stop growing."""

import ast
from collections.abc import Iterable, Iterator

from torchstray.analysis.source import enclosing, function_at, tree_of
from torchstray.report.finding import Location

_REMOVES = frozenset({"clear", "pop", "popitem", "popleft", "remove", "reset"})
_LIMITS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.In, ast.NotIn)
_CALLED_BY_TRAINERS = ("_step", "_step_end", "_batch_start", "_batch_end", "on_log")


def may_be_bounded(
    name: str, keeping: ast.stmt, location: Location, loop: ast.stmt | None, files: Iterable[str]
) -> bool:
    """`keeping` is the statement at `location` that adds to `name`. `loop` is None if a library has it."""
    is_in_loop = loop is not None and loop in enclosing(location)
    scope = loop if is_in_loop else function_at(location)
    if _is_guarded(location, scope) or _has_reused_key(keeping, scope):
        return True
    nodes = (node for file in files for node in ast.walk(tree_of(file) or ast.Pass()))
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]
    starts = [loop] if loop else [each for each in functions if each.name.endswith(_CALLED_BY_TRAINERS)]
    near = [each for each in (scope, loop) if each is not None]
    far = _called_from([*near, *starts], functions)
    return any(_lets_go(each, name, keeping) for each in near) or any(
        _lets_go(each, name, keeping, has_own_locals=True) for each in far
    )


def name_in(target: ast.expr) -> str | None:
    """`cache` for `cache`, `self.cache[key]` and `cache.setdefault(key, [])`."""
    match target:
        case ast.Subscript(inner) | ast.Call(ast.Attribute(inner, "get" | "setdefault")):
            return name_in(inner)
    return getattr(target, "id", None) or getattr(target, "attr", None)


def _called_from(scopes: list[ast.stmt], functions: list[ast.FunctionDef]) -> Iterator[ast.stmt]:
    """The scopes, and each function that they call by its name, however indirectly."""
    seen = set(scopes)
    while scopes:
        yield (scope := scopes.pop())
        names = {name_in(node.func) for node in ast.walk(scope) if isinstance(node, ast.Call)} - {"__init__"}
        called = [function for function in functions if function.name in names and function not in seen]
        seen.update(called)
        scopes += called


def _lets_go(scope: ast.stmt, name: str, keeping: ast.stmt, *, has_own_locals: bool = False) -> bool:
    is_global = any(
        name in node.names for node in ast.walk(scope) if isinstance(node, ast.Global | ast.Nonlocal)
    )
    for node in ast.walk(scope):
        match node:
            case ast.Call(ast.Attribute(target, method)) if method in _REMOVES and name_in(target) == name:
                return True
            case ast.Compare(ast.Call(ast.Name("len"), [target])) if name_in(target) == name:
                return True
            case ast.Delete(targets) if name in map(name_in, targets):
                return True
            case ast.Assign(targets, value):
                parts = (part for target in targets for part in getattr(target, "elts", [target]))
                written = [part for part in parts if name_in(part) == name]
                if has_own_locals and not is_global and all(isinstance(part, ast.Name) for part in written):
                    continue
                if written and (node is not keeping or _is_trimmed(value, name)):
                    return True
    return False


def _is_trimmed(value: ast.expr, name: str) -> bool:
    """As in `bank = torch.cat([bank, new])[-100:]`."""
    return any(
        isinstance(node, ast.Subscript)
        and any(isinstance(part, ast.Slice) for part in ast.walk(node.slice))
        and any(isinstance(part, ast.expr) and name_in(part) == name for part in ast.walk(node.value))
        for node in ast.walk(value)
    )


def _is_guarded(location: Location, scope: ast.stmt | None) -> bool:
    """As by `if step < 100`, or `if key not in cache`."""
    tests = (
        node.test
        for node in enclosing(location)
        if isinstance(node, ast.If) and scope is not None and node.lineno > scope.lineno
    )
    return any(isinstance(node, _LIMITS) for test in tests for node in ast.walk(test))


def _has_reused_key(statement: ast.stmt, scope: ast.stmt | None) -> bool:
    """Only the loop's own variable is known to be a new key each time."""
    match statement:
        case ast.Assign([ast.Subscript(_, key)]):
            counters = ast.walk(scope.target) if isinstance(scope, ast.For) else ()
            return ast.unparse(key) not in {node.id for node in counters if isinstance(node, ast.Name)}
    return False
