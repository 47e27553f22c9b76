"""Which assignments a variable may have its value from, and where a variable or a definition is used."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from torchstray.lint.classes import resolve_expression
from torchstray.lint.codebase import Codebase
from torchstray.lint.project import File
from torchstray.lint.safety.verdict import NotShownError

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_SCOPES = (*FUNCTIONS, ast.ClassDef, ast.Module)
_LOOKS_UP_GLOBALS = re.compile(r"(?<![\w.])(?<!def )(?:globals|eval|exec)\(|modules\[__name__\]")


def position(node: ast.AST) -> tuple[int, int]:
    return getattr(node, "lineno", 0), getattr(node, "col_offset", 0)


def end_of(node: ast.AST) -> tuple[int, int]:
    return getattr(node, "end_lineno", 0), getattr(node, "end_col_offset", 0)


def statement_of(code: Codebase, node: ast.AST) -> ast.stmt:
    return next(each for each in (node, *code.ancestors(node)) if isinstance(each, ast.stmt))


def scope_of(code: Codebase, node: ast.AST) -> ast.AST:
    """The function, class or file whose body runs `node`. A parameter belongs to its function."""
    child = node
    for parent in code.ancestors(node):
        is_body = isinstance(child, ast.stmt) or child is getattr(parent, "body", None)
        if isinstance(parent, _SCOPES) and (is_body or isinstance(node, ast.arg)):
            return parent
        child = parent
    return node


def is_read(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Load)


def targets_given(parent: ast.AST, value: ast.AST) -> list[ast.AST] | None:
    """What `parent` binds to its child `value`, or to a part of that. None if it is not such a binding."""
    match parent:
        case ast.Assign(targets):
            return [*targets]
        case ast.AnnAssign(target, value=given) | ast.AugAssign(target, value=given) if given is value:
            return [target]
        case ast.For(target) | ast.comprehension(target):
            return [target] if parent.iter is value else []
        case ast.arguments():  # A default.
            return [*parent.posonlyargs, *parent.args, *parent.kwonlyargs]
    return None


def _binds(node: ast.AST, name: str) -> bool:
    if isinstance(node, ast.alias):
        return (node.asname or node.name.partition(".")[0]) == name
    return not (is_read(node) or isinstance(node, ast.Attribute | ast.Global | ast.Nonlocal))


def _by_scope(code: Codebase, name: str, file: File) -> dict[ast.AST, list[ast.AST]]:
    def group() -> dict[ast.AST, list[ast.AST]]:
        found: dict[ast.AST, list[ast.AST]] = {}
        for node in code.mentions(name, file):
            found.setdefault(scope_of(code, node), []).append(node)
        return found

    return code.once(("scopes", name, file), group)


def home_of(code: Codebase, name: str, at: ast.AST) -> ast.AST:
    """The scope that owns the variable `name`, as it is seen from `at`."""
    file, inner = code.file_of(at), scope_of(code, at)
    mentions, scope = _by_scope(code, name, file), inner
    while scope is not file.tree:
        own = mentions.get(scope, [])
        if any(isinstance(node, ast.Global) for node in own):
            break
        is_visible = scope is inner or not isinstance(scope, ast.ClassDef)
        is_outer = any(isinstance(node, ast.Nonlocal) for node in own)
        if is_visible and not is_outer and any(_binds(node, name) for node in own):
            return scope
        scope = scope_of(code, scope)
    return file.tree


def _of_variable(code: Codebase, name: str, at: ast.AST) -> list[ast.AST]:
    home, file = home_of(code, name, at), code.file_of(at)

    def collect() -> list[ast.AST]:
        groups = _by_scope(code, name, file).values()
        return [node for nodes in groups if home_of(code, name, nodes[0]) is home for node in nodes]

    return code.once(("variable", name, home), collect)


def reads_of(code: Codebase, name: str, at: ast.AST) -> list[ast.Name]:
    """Every read, in its own file, of the variable that `name` means at `at`."""
    return [node for node in _of_variable(code, name, at) if isinstance(node, ast.Name) and is_read(node)]


def bindings_at(code: Codebase, name: str, at: ast.AST) -> list[ast.AST]:
    """The targets, parameters, imports and definitions that may have given `name` its value at `at`."""
    bindings = [node for node in _of_variable(code, name, at) if _binds(node, name)]
    around, scope = list(code.ancestors(at)), scope_of(code, at)
    loops = {node: _comprehension_of(code, node) for node in bindings}
    if inner := [
        node for node, loop in loops.items() if loop in around and not _is_in_source(code, at, loop)
    ]:
        return inner
    bindings = [node for node in bindings if loops[node] is None]
    if any(scope_of(code, node) is not scope for node in bindings):
        return bindings
    earlier = [node for node in bindings if _takes_effect(code, node) <= position(at)]
    last = max((index for index, node in enumerate(earlier) if always_precedes(code, node, at)), default=0)
    passed = (
        set(code.ancestors(earlier[last])) if earlier and always_precedes(code, earlier[last], at) else ()
    )
    repeated = [each for each in around if isinstance(each, ast.For | ast.While) and each not in passed]
    later = [node for node in bindings if node not in earlier and set(repeated) & set(code.ancestors(node))]
    return earlier[last:] + later


def _comprehension_of(code: Codebase, node: ast.AST) -> ast.AST | None:
    owner = next(
        each for each in code.ancestors(node) if not isinstance(each, ast.Tuple | ast.List | ast.Starred)
    )
    return code.parent(owner) if isinstance(owner, ast.comprehension) else None


def _is_in_source(code: Codebase, node: ast.AST, comprehension: ast.AST | None) -> bool:
    """Whether `node` is in what the comprehension runs over, which is evaluated outside it."""
    return isinstance(comprehension, COMPREHENSIONS) and comprehension.generators[0].iter in (
        node,
        *code.ancestors(node),
    )


def _takes_effect(code: Codebase, binding: ast.AST) -> tuple[int, int]:
    statement = statement_of(code, binding)
    if isinstance(statement, ast.For):
        return end_of(statement.iter)
    return end_of(statement if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign) else binding)


def always_precedes(code: Codebase, binding: ast.AST, at: ast.AST) -> bool:
    """Whether a binding that stands before `at` has run whenever `at` runs."""
    statement, around = statement_of(code, binding), {at, *code.ancestors(at)}
    if isinstance(binding, ast.arg) or _comprehension_of(code, binding):
        return True
    if isinstance(statement, ast.For):
        return not around.isdisjoint(statement.body)
    is_plain = not isinstance(code.parent(binding), ast.NamedExpr) and getattr(statement, "value", True)
    return bool(is_plain) and not around.isdisjoint(block_of(code, statement))


def block_of(code: Codebase, statement: ast.stmt) -> list[ast.stmt]:
    blocks = (value for _, value in ast.iter_fields(code.parent(statement)) if isinstance(value, list))
    return next(block for block in blocks if statement in block)


def references(code: Codebase, name: str, at: ast.AST) -> list[ast.expr]:
    """Every expression in the project that stands for the variable or definition `name` of `at`'s scope."""
    file = code.file_of(at)
    if home_of(code, name, at) is not file.tree:
        return list(reads_of(code, name, at))
    return code.once(("references", name, file), lambda: list(_global_references(code, name, file, set())))


def _global_references(
    code: Codebase, name: str, file: File, seen: set[tuple[str, File]]
) -> Iterator[ast.expr]:
    if (name, file) in seen:
        return
    seen.add((name, file))
    if _LOOKS_UP_GLOBALS.search(file.source.text):
        raise NotShownError(f"{code.name_of(file.source.name)} may look `{name}` up by its name")
    for node in code.mentions(name, file):
        if isinstance(node, ast.Name) and is_read(node) and home_of(code, name, node) is file.tree:
            yield node
    path = Path(file.source.name)
    module = path.parent.name if path.stem == "__init__" else path.stem
    if not module.isidentifier():
        return
    yield from _through_the_module(code, name, module)
    dots = r"|from\s+\.+" if path.stem == "__init__" else ""
    source = rf"(?:\b{module}{dots})\s+import\s+"
    stars = code.search(module, rf"{source}\*|%run\b.*\b{module}\b")
    for importer in code.load(stars, name):
        yield from _global_references(code, name, importer, seen)
    for importer in code.load(code.search(name, rf"{source}(?:\([^)]*|(?:.|\\\s+)*)\b{name}\b"), name):
        for alias in code.mentions(name, importer):
            if isinstance(alias, ast.alias) and scope_of(code, alias) is importer.tree:
                yield from _global_references(code, alias.asname or name, importer, seen)
            elif isinstance(alias, ast.alias):
                yield from reads_of(code, alias.asname or name, alias)


def _through_the_module(code: Codebase, name: str, module: str) -> Iterator[ast.expr]:
    """`models.Net`. A file that hands the module itself on may reach any name in it."""
    imports = rf"\bimport\s+(?:\([^)]*|.*)\b{module}\b"
    for importer in code.load([*{*code.search(module, imports), *code.search(f"{module}.{name}")}], module):
        mentions = code.mentions(module, importer)
        uses: list[ast.expr] = [node for node in mentions if isinstance(node, ast.Attribute)]
        for alias in mentions:
            if isinstance(alias, ast.alias) and module == alias.name.split(".")[-1 if alias.asname else 0]:
                uses += reads_of(code, alias.asname or module, alias)
        for use in uses:
            parent = code.parent(use)
            if not _is_path(code, use) or _is_part_of_torch(importer, use):
                continue
            if not isinstance(parent, ast.Attribute) or parent.attr == "__dict__":
                raise code.doubt(parent, f"may look `{name}` up by its name")
            if parent.attr == name:
                yield parent


def _is_part_of_torch(file: File, node: ast.expr) -> bool:
    found = resolve_expression(file, node)
    return isinstance(found, str) and found.startswith(("torch.", "torchvision."))


def _is_path(code: Codebase, node: ast.expr) -> bool:
    """Whether a dotted name starts with something that was imported."""
    while isinstance(node, ast.Attribute):
        node = node.value
    return isinstance(node, ast.Name) and any(
        isinstance(each, ast.alias) for each in bindings_at(code, node.id, node)
    )
