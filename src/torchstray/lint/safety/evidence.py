"""The reads of a variable that are sure to see the value that it has at some other place."""

import ast
from collections.abc import Iterator

from torchstray.lint.codebase import Codebase
from torchstray.lint.safety.variables import (
    COMPREHENSIONS,
    bindings_at,
    block_of,
    position,
    reads_of,
    scope_of,
    statement_of,
)

_JUMPS = (ast.Return, ast.Raise, ast.Continue, ast.Break)


def certain_reads(code: Codebase, name: str, at: ast.AST) -> Iterator[ast.Name]:
    """The reads of `name` that run, on the same value, whenever `at` does.

    If one of them works only on a tensor, then a program that works has a tensor in `name` at `at`.
    """
    scope, around = scope_of(code, at), {at, *code.ancestors(at)}
    if any(isinstance(each, ast.Try) and each.handlers for each in around):
        return
    bindings = bindings_at(code, name, at)
    for read in reads_of(code, name, at):
        if scope_of(code, read) is scope and _runs_with(code, read, around):
            is_same = bindings_at(code, name, read) == bindings and not _between(bindings, read, at)
            yield from [read] if is_same else []


def _between(nodes: list[ast.AST], first: ast.AST, second: ast.AST) -> bool:
    start, end = sorted(position(each)[0] for each in (first, second))
    return any(start <= position(node)[0] < end for node in nodes if not isinstance(node, ast.arg))


def _runs_with(code: Codebase, read: ast.AST, around: set[ast.AST]) -> bool:
    statement, child = statement_of(code, read), read
    for parent in code.ancestors(read):
        if child is statement:
            break
        if child not in around and _may_skip(parent, child):
            return False
        child = parent
    block = block_of(code, statement)
    own = next((each for each in block if each in around), None)
    if own is None:
        return False
    passed = block[block.index(own) : block.index(statement)]
    return not any(isinstance(node, _JUMPS) for each in passed for node in ast.walk(each))


def _may_skip(parent: ast.AST, child: ast.AST) -> bool:
    match parent:
        case ast.BoolOp(values=[first, *_]) | ast.IfExp(test=first) | ast.Assert(test=first):
            return child is not first
    return isinstance(parent, (*COMPREHENSIONS, ast.ExceptHandler, ast.match_case))
