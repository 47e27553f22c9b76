"""Rewrites loops and the comparisons on counters, so that they go through the `Runtime`.

for i, batch in enumerate(loader):      for i, batch in R.over(site, R.call(enumerate, loader)):
    if i % 100 == 0:                        if R.compare(site, i, (100, 0)):

while step < steps:                     for () in R.repeat(site):
                                            if not R.compare(site, step, steps): break
"""

import ast
import re
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from torchstray.analysis.stack import is_installed
from torchstray.diagnose.containment import contained
from torchstray.dry_run.loops.counter_names import (
    CounterNames,
    guards_a_container,
    improvement_in,
    is_best_so_far,
)
from torchstray.dry_run.loops.library_loops import functions_to_rewrite
from torchstray.dry_run.loops.runtime import Runtime
from torchstray.dry_run.loops.schedules import TestedOperands
from torchstray.dry_run.loops.sites import ComparisonSite, LoopSite
from torchstray.dry_run.loops.whole import WholeLoops
from torchstray.running.probes import PROBE, is_compiled

RUNTIME = "__torchstray_loops__"
_OPERATORS = {
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.In: "in",
    ast.NotIn: "not in",
}
_COUNTING_CALLS = ("enumerate", "zip", "islice", "count")
_PROGRESS_BARS = ("tqdm", "track", "progress_bar")
_COUNTED = re.compile(r"^while |^for [^.]* in ([\w.]+\()*[\w.]*(range|count)\(")
_OF_STEPS = re.compile(r"step|frame|^while True$")
_LONGEST_TITLE = 60


class LoopPass:
    """A `SourcePass` for the user's files, and for a few functions of libraries."""

    def __init__(self, runtime: Runtime, whole: WholeLoops) -> None:
        self.names = {RUNTIME: runtime}
        self._whole = whole

    def wants(self, file: str) -> bool:
        return _is_the_programs(file) or bool(functions_to_rewrite(file))

    def rewrite(self, tree: ast.Module, file: str) -> None:
        with contained("rewriting loops"):
            if not functions_to_rewrite(file):
                _Rewriter(tree, file, self._whole).visit(tree)
                return
            bodies = (tree.body, *(each.body for each in tree.body if isinstance(each, ast.ClassDef)))
            functions = (node for body in bodies for node in body if isinstance(node, ast.FunctionDef))
            wanted = ast.Module([each for each in functions if each.name in functions_to_rewrite(file)], [])
            _Rewriter(wanted, file, self._whole).visit(wanted)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, tree: ast.Module, file: str, whole: WholeLoops) -> None:
        self._file, self._whole = file, whole
        self._names = CounterNames(tree, file)
        self._is_exit = self._is_header = False
        self._statement: ast.If | None = None
        """The one whose test is being rewritten."""
        self._operands = TestedOperands(tree)

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.expr) and (test := self._operands.pop(node)):
            return _call("as_tested", node, _constant((self._file, *test)), node)
        return super().visit(node)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        if not is_compiled(node):
            with self._with(_names=CounterNames(node, f"{self._file}:{node.lineno}", self._names)):
                self.generic_visit(node)
        return node

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        return node if is_compiled(node) else self.generic_visit(node)

    def visit_AsyncFunctionDef(self, node: ast.AsyncFunctionDef) -> ast.AST:
        """Loops of different tasks would be taken for nested ones."""
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        return node

    def visit_For(self, node: ast.For) -> ast.AST:
        site = self._site(node, ast.unparse(ast.For(node.target, node.iter, [], [], lineno=0)).rstrip(":"))
        may_work = _has_call(node.body)
        node.body, node.orelse = self._block(node.body), self._block(node.orelse)
        if _yields(node.body):
            node.iter = _call("passed_on", node.iter, self._header(node.iter))
        elif may_work:
            node.iter = _call("over", node.iter, site, self._header(node.iter))
        else:
            node.iter = _call("over_generator", node.iter, site, node.iter)
        return node

    def visit_While(self, node: ast.While) -> ast.AST:
        site = self._site(node, f"while {ast.unparse(node.test)}")
        is_plain = _has_call(node.body) and not node.orelse and not _yields([node.test, *node.body])
        node.test = self._test(node.test, is_exit=True)
        node.body, node.orelse = self._block(node.body), self._block(node.orelse)
        if not is_plain:
            return node
        leave = ast.copy_location(ast.If(ast.UnaryOp(ast.Not(), node.test), [ast.Break()], []), node.test)
        loop = ast.For(ast.Tuple([], ast.Store()), _call("repeat", node.test, site), [leave, *node.body], [])
        return ast.copy_location(loop, node)

    def visit_If(self, node: ast.If) -> ast.AST:
        is_exit = _leaves(node.body[-1])
        is_check = isinstance(node.body[-1], ast.Raise) and not is_exit  # As good as an `assert`.
        if not (is_check or guards_a_container(node)):
            self._operands.note(node, self._names)
            with self._with(_statement=node):
                node.test = self._test(node.test, is_exit=is_exit)
        node.body, node.orelse = self._block(node.body), self._block(node.orelse)
        return node

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        self._operands.note(node, self._names)
        node.test = self._test(node.test, is_exit=False)
        node.body, node.orelse = self.visit(node.body), self.visit(node.orelse)
        return node

    def visit_ListComp(self, node: ast.ListComp) -> ast.AST:
        first = node.generators[0]
        title = f"[... for {ast.unparse(first.target)} in {ast.unparse(first.iter)}]"
        if _has_call([node.elt]) and not first.is_async and not _yields([node]):
            is_whole = self._whole.include(self._file, range(node.lineno, (node.end_lineno or 0) + 1))
            site = _constant(LoopSite(self._file, node.lineno, _shortened(title), is_whole))
            first.iter = _call("over", first.iter, site, self._header(first.iter))
        return self.generic_visit(node)

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        """Its conditions select data."""
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = getattr(node.func, "id", None) or getattr(node.func, "attr", "")
        with self._with(_is_header=self._is_header or name.lower() in _PROGRESS_BARS, _is_exit=False):
            self.generic_visit(node)
        if not (self._is_header and name in _COUNTING_CALLS):
            return node
        call = _call("call", node, node.func, *node.args)
        call.keywords = node.keywords
        return call

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if len(node.ops) > 1 or (operator := _OPERATORS.get(type(node.ops[0]))) is None:
            return self._chained(node)
        left, right = node.left, node.comparators[0]
        if isinstance(left, ast.BinOp) and isinstance(left.op, ast.Mod) and operator in ("==", "!="):
            return self._periodic(node, left, f"%{operator}", right) or node
        sides = [self._names.describe(left), None if operator.endswith("in") else self._names.describe(right)]
        if operator[0] in "<>" and is_best_so_far(left) != is_best_so_far(right) and not _has_constant(node):
            site = self._comparison(node, operator, None, None, tuple(improvement_in(self._statement)))
        elif any(sides):
            site = self._comparison(node, operator, *sides)
        else:
            return self.generic_visit(node)
        return _call("compare", node, site, left, right)

    def _chained(self, node: ast.Compare) -> ast.AST:
        """`start <= step < end`, if naming the middle twice has no effect."""
        middle = node.comparators[0]
        if len(node.ops) != 2 or not isinstance(middle, ast.Name) or self._names.kind_of(middle) is None:
            return node
        halves = zip((node.left, middle), node.ops, node.comparators, strict=True)
        tests = [ast.copy_location(ast.Compare(left, [op], [right]), node) for left, op, right in halves]
        return ast.copy_location(ast.BoolOp(ast.And(), list(map(self.visit, tests))), node)

    def _periodic(
        self, node: ast.expr, modulo: ast.BinOp, operator: str, remainder: ast.expr
    ) -> ast.expr | None:
        counter = self._names.describe(modulo.left)
        if counter is None:
            return None
        site = self._comparison(node, operator, counter, None)
        return _call("compare", node, site, modulo.left, ast.Tuple([modulo.right, remainder], ast.Load()))

    def _test(self, node: ast.expr, *, is_exit: bool) -> Any:
        """Where only the truth of `node` matters, so that `step % 10` is a comparison too."""
        match node:
            case ast.BoolOp():
                node.values = [self._test(each, is_exit=is_exit) for each in node.values]
            case ast.UnaryOp(ast.Not()):
                node.operand = self._test(node.operand, is_exit=is_exit)
            case ast.BinOp(op=ast.Mod()):
                return self._periodic(node, node, "%!=", ast.Constant(0)) or node
            case _:
                with self._with(_is_exit=is_exit):
                    return self.visit(node)
        return node

    def _header(self, node: ast.expr) -> Any:
        with self._with(_is_header=True):
            return self.visit(node)

    def _block(self, body: list[ast.stmt]) -> list[ast.stmt]:
        return list(map(self.visit, body))

    def _site(self, node: ast.For | ast.While, title: str) -> ast.expr:
        header = node.iter if isinstance(node, ast.For) else node.test
        is_whole = self._whole.include(self._file, range(node.lineno, (header.end_lineno or node.lineno) + 1))
        is_counted, counts_steps = (bool(each.search(title)) for each in (_COUNTED, _OF_STEPS))
        return _constant(
            LoopSite(self._file, node.lineno, _shortened(title), is_whole, is_counted, counts_steps)
        )

    def _comparison(
        self, node: ast.expr, operator: str, left: Any, right: Any, improvement: Any = None
    ) -> ast.expr:
        place = self._file, node.lineno, _shortened(ast.unparse(node))
        end_line = (self._statement or node).end_lineno or node.lineno
        return _constant(ComparisonSite(*place, operator, left, right, self._is_exit, end_line, improvement))

    @contextmanager
    def _with(self, **state: object) -> Iterator[None]:
        before = {name: getattr(self, name) for name in state}
        vars(self).update(state)
        try:
            yield
        finally:
            vars(self).update(before)


def _is_the_programs(file: str) -> bool:
    """Its loops matter wherever it is. But `pip install --target` puts libraries outside `site-packages`."""
    return not is_installed(file) and not any(map(_holds_libraries, Path(file).absolute().parents))


@cache
def _holds_libraries(folder: Path) -> bool:
    return str(folder) in sys.path[1:] and any(folder.glob("*.dist-info"))


def _call(method: str, place: ast.expr, *args: ast.expr) -> ast.Call:
    function = ast.Attribute(ast.Name(RUNTIME, ast.Load()), method, ast.Load())
    # Python gives a method call the line on which the attribute ends.
    function.lineno = function.end_lineno = place.lineno
    function.col_offset = function.end_col_offset = place.col_offset
    return ast.copy_location(ast.Call(function, list(args), []), place)


def _constant(site: tuple[Any, ...]) -> ast.expr:
    return ast.Constant(tuple(site))  # type: ignore[arg-type]


def _shortened(title: str) -> str:
    return title if len(title) <= _LONGEST_TITLE else f"{title[:_LONGEST_TITLE]} ..."


def _has_constant(node: ast.Compare) -> bool:
    return any(isinstance(each, ast.Constant) for each in (node.left, *node.comparators))


def _has_call(body: Collection[ast.AST]) -> bool:
    calls = (node for statement in body for node in ast.walk(statement) if isinstance(node, ast.Call))
    return any(getattr(call.func, "id", None) != PROBE for call in calls)


def _yields(nodes: Collection[ast.AST]) -> bool:
    pauses = ast.Yield | ast.YieldFrom | ast.Await
    return any(isinstance(each, pauses) for node in nodes for each in ast.walk(node))


def _leaves(statement: ast.stmt) -> bool:
    """Whether it may end a loop. A `return` with a value more likely ends a helper, such as a schedule."""
    match statement:
        case ast.Break() | ast.Return(None):
            return True
        case ast.Expr(ast.Call(function)) | ast.Raise(ast.Call(function) | (ast.Name() as function)):
            return ast.unparse(function).endswith(("exit", "quit", "Exit", "StopIteration"))
    return False
