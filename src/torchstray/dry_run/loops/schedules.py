"""Finds the arithmetic that relies on a test of a counter, so that both can be given the same value.

    if step < warm_up:
        return step / warm_up
    return math.sqrt(step - warm_up)

If only the test were answered for a late step, the root would be of a negative number.
"""

import ast
from collections.abc import Iterator, Sequence

from torchstray.dry_run.loops.counter_names import CounterNames
from torchstray.dry_run.loops.sites import CounterKind

_ORDERINGS = ast.Lt | ast.LtE | ast.Gt | ast.GtE


class TestedOperands:
    """The reads of counters in one file that rely on a test."""

    def __init__(self, tree: ast.Module) -> None:
        self._tests: dict[ast.expr, tuple[int, str]] = {}
        self._following = {
            statement: block[number + 1 :]
            for node in ast.walk(tree)
            for block in (getattr(node, "body", None), getattr(node, "orelse", None))
            if isinstance(block, list)
            for number, statement in enumerate(block)
            if isinstance(statement, ast.If) and isinstance(statement.body[-1], ast.Return | ast.Continue)
        }

    def note(self, node: ast.If | ast.IfExp, names: CounterNames) -> None:
        """Call this before any part of `node` is rewritten."""
        for side, variable in _compared_in(node.test):
            if (counter := names.describe(side)) and counter[1] == CounterKind.PROGRESS:
                for part in self._governed_by(node):
                    for operand in _operands_in(part, ast.unparse(variable)):
                        self._tests.setdefault(operand, (side.lineno, counter[0]))

    def pop(self, node: ast.expr) -> tuple[int, str] | None:
        """The line of the test that `node` relies on, and the key of its counter."""
        return self._tests.pop(node, None)

    def _governed_by(self, node: ast.If | ast.IfExp) -> Sequence[ast.AST]:
        if isinstance(node, ast.IfExp):
            return node.body, node.orelse
        return *node.body, *node.orelse, *self._following.get(node, ())


def _compared_in(test: ast.expr) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Each side of an ordering in `test`, and the variable in it: `step + 1`, and `step`."""
    for node in ast.walk(test):
        if isinstance(node, ast.Compare) and all(isinstance(each, _ORDERINGS) for each in node.ops):
            for side in (node.left, *node.comparators):
                match side:
                    case ast.BinOp(variable, ast.Add() | ast.Sub(), ast.Constant()):
                        yield side, variable
                    case ast.Name() | ast.Attribute() | ast.Subscript():
                        yield side, side


def _operands_in(node: ast.AST, variable: str, *, is_measured: bool = False) -> Iterator[ast.expr]:
    """Where `variable` is part of a difference or a ratio. An index, and `step - 1`, mean what really ran."""
    match node:
        case ast.expr() if is_measured and ast.unparse(node) == variable:
            yield node
        case ast.Subscript() | ast.FunctionDef() | ast.AsyncFunctionDef() | ast.Lambda() | ast.ClassDef():
            pass
        case ast.BinOp(left, operator, right):
            is_measured |= isinstance(operator, ast.Sub | ast.Div) and ast.unparse(right) != "1"
            for operand in (left, right):
                yield from _operands_in(operand, variable, is_measured=is_measured)
        case ast.Call(ast.Name("int" | "float"), [inner]):
            yield from _operands_in(inner, variable, is_measured=is_measured)
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _operands_in(child, variable)
