"""Spelling the right device, or dtype, with the names that a statement can see."""

import ast
from collections.abc import Callable, Iterator
from itertools import pairwise

from torchstray.fixing.code import Statement, block_with, is_always
from torchstray.fixing.edits.names import arguments_of, bound_in, targets_of
from torchstray.fixing.facts import Fact, ValueKind


def device_code(statement: Statement, device: str | None) -> str | None:
    """The most natural code for `device` that is also right on a machine without it: `x.device`, `device`."""
    for code, kind in _sources(statement, lambda fact: fact.devices == {device}):
        return code if kind is ValueKind.DEVICE else f"{_tensor_in(code, kind)}.device"
    return '"cuda"' if device == "cuda:0" and _needs_cuda(statement.file.tree) else None


def _needs_cuda(tree: ast.Module) -> bool:
    """Whether the file names CUDA outright and never asks for it, so that it runs nowhere else."""
    pending: list[ast.AST] = [] if "is_available" in ast.dump(tree) else [tree]
    while pending:
        match node := pending.pop():
            case ast.Call(ast.Attribute(attr="cuda"), []) | ast.Call(
                ast.Attribute(attr="to"), [ast.Constant("cuda")]
            ):
                return True
            case ast.If(ast.Compare(ast.Name("__name__"))):
                pending += node.body
            case _ if not isinstance(node, ast.If | ast.IfExp | ast.Try):
                pending += ast.iter_child_nodes(node)
    return False


def dtype_code(statement: Statement, dtype: str) -> str | None:
    for code, kind in _sources(statement, lambda fact: fact.dtype == dtype):
        return f"{_tensor_in(code, kind)}.dtype"
    return None


def _tensor_in(code: str, kind: ValueKind) -> str:
    return code if kind is ValueKind.TENSOR else f"next({code}.parameters())"


def _sources(statement: Statement, is_right: Callable[[Fact], bool]) -> list[tuple[str, ValueKind]]:
    """Best first. One that was right only sometimes follows the program, as `x.device` does in a layer."""
    ranked: list[tuple[int, bool, int, str, ValueKind]] = []
    for code, facts in statement.variables.items():
        kind, root = next(iter(facts)).kind, _root(code)
        is_usable = kind in (ValueKind.TENSOR, ValueKind.DEVICE) or (
            kind is ValueKind.MODULE and all(fact.has_parameters for fact in facts)
        )
        if is_usable and is_always(facts, kind) and any(map(is_right, facts)) and _is_sure(root, statement):
            is_read = any(ast.unparse(node) == code for node in statement.expressions)
            ranked.append((_rank(statement, code, kind), not is_read, len(ranked), code, kind))
    return [(code, kind) for *_, code, kind in sorted(ranked)]


def _rank(statement: Statement, code: str, kind: ValueKind) -> int:
    """A function should go by what it is given, and a script by the device that it chose."""
    function, root = statement.function, _root(code)
    is_argument = function is not None and root in arguments_of(function) and root != "self"
    is_local = function is None or root in arguments_of(function) or root in bound_in(function)
    if kind is ValueKind.DEVICE:
        return 2 if root == "self" else 0 if is_local else 6 if statement.owner else 3
    if kind is ValueKind.TENSOR:
        return 1 if is_argument else 4 if is_local else 8
    return 5 if is_local else 7


def _root(code: str) -> str:
    return code.partition(".")[0].partition("[")[0]


def _is_sure(name: str, statement: Statement) -> bool:
    """Whether the name has a value here however the program is configured, and not only in this run."""
    path = [*statement.parents, statement.node]
    is_deferred = False
    for parent, child in reversed(list(pairwise(path))):
        block = block_with(child, parent)
        earlier = block if is_deferred or child not in block else block[: block.index(child)]
        if any(_surely_binds(each, name, is_deferred) for each in earlier):
            return True
        if isinstance(parent, ast.For | ast.With) and name in targets_of(parent):
            return True
        if isinstance(parent, ast.FunctionDef | ast.AsyncFunctionDef):
            if name in arguments_of(parent):
                return name not in _optional_arguments(parent.args)
            is_deferred = True
    return False


def _surely_binds(node: ast.stmt, name: str, is_deferred: bool) -> bool:
    def in_block(block: list[ast.stmt]) -> bool:
        return any(_surely_binds(each, name, is_deferred) for each in block)

    match node:
        case ast.If(ast.Compare(ast.Name("__name__"))):
            return False  # A module that imports the function would not have the name.
        case ast.If(body=body, orelse=other):
            return in_block(body) and in_block(other)
        case ast.With(body=body):
            return name in targets_of(node) or in_block(body)
        case ast.Import(names) | ast.ImportFrom(names=names):
            return any((each.asname or each.name) == name for each in names)
    return isinstance(node, ast.Assign | ast.AnnAssign) and name in targets_of(node)


def _optional_arguments(arguments: ast.arguments) -> Iterator[str]:
    positional = [*arguments.posonlyargs, *arguments.args]
    pairs = [
        *zip(reversed(positional), reversed(arguments.defaults), strict=False),
        *zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True),
    ]
    return (
        each.arg for each, default in pairs if isinstance(default, ast.Constant) and default.value is None
    )
