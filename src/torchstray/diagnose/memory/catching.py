"""Whether the program is ready for an out-of-memory error, as one that searches for a batch size is.

A handler that catches everything, to log it or to clean up, is not: handing it the error would only end the
run before its full need is known.
"""

import ast
import re
from collections.abc import Iterable
from itertools import pairwise
from types import FrameType

from torchstray.analysis.source import enclosing
from torchstray.analysis.stack import is_installed, location_of
from torchstray.compat.frames import is_internal
from torchstray.report.finding import Location

_ERROR = re.compile(r"OutOfMemory|(?<![A-Za-z])OOM")
_BASES = frozenset({"RuntimeError", "Exception", "BaseException"})
_ABOUT_MEMORY = re.compile(r"out.?of.?memory|(?<![a-z])oom(?![a-z])|reduce_batch|empty_cache", re.IGNORECASE)


def would_be_handled(stack: Iterable[FrameType]) -> bool:
    return any(map(_handles, stack))


def is_search(loop: Location | None) -> bool:
    """Whether the loop there tries batch sizes. One that only skips a batch that fails does not."""
    statement = next(reversed(enclosing(loop)), None)
    return isinstance(statement, ast.For | ast.While) and any(
        isinstance(node, ast.Try)
        and any(_is_meant_for_it(handler, is_own=False) for handler in node.handlers)
        and any(map(_ends_or_narrows, ast.walk(node)))
        for node in statement.body
    )


def _ends_or_narrows(node: ast.AST) -> bool:
    """`high = middle - 1` narrows a bisection."""
    return isinstance(node, ast.Break | ast.Return) or (
        isinstance(node, ast.ExceptHandler) and any(isinstance(part, ast.Assign) for part in node.body)
    )


def _handles(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    if is_internal(file):
        return False
    for outer, inner in reversed(list(pairwise(enclosing(location_of(frame))))):
        match outer:
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                break
            case ast.Try(body, handlers) if inner in body:
                if any(_is_meant_for_it(handler, is_own=not is_installed(file)) for handler in handlers):
                    return True
            case ast.With(items) if any(_ERROR.search(ast.unparse(item)) for item in items):
                return True  # Such as `suppress` and `pytest.raises`.
    return False


def _is_meant_for_it(handler: ast.ExceptHandler, *, is_own: bool) -> bool:
    caught = "BaseException" if handler.type is None else ast.unparse(handler.type)
    if isinstance(handler.body[-1], ast.Raise) and not any(map(_leaves, ast.walk(handler))):
        return False
    if _ERROR.search(caught):
        return True
    names = set(re.findall(r"\w+", caught))
    if names & _BASES and _ABOUT_MEMORY.search(ast.unparse(handler)):
        return True
    return is_own and "RuntimeError" in names


def _leaves(node: ast.AST) -> bool:
    return isinstance(node, ast.Return | ast.Continue | ast.Break)
