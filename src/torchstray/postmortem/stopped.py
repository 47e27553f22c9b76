"""The stack as it was when an error was raised."""

import ast
import itertools
from dataclasses import dataclass
from types import CodeType, FrameType, TracebackType
from typing import Any

from torchstray.analysis.source import own_nodes, statement_at
from torchstray.compat.frames import is_ours
from torchstray.report.finding import Location


@dataclass(frozen=True, eq=False)
class Stopped:
    """Reads like a frame. The real one has since run its `finally` and `except` blocks, and left the line."""

    entry: TracebackType

    def __getattr__(self, name: str) -> Any:
        return getattr(self.entry.tb_frame, name)

    @property
    def f_lineno(self) -> int:
        return self.entry.tb_lineno

    @property
    def f_lasti(self) -> int:
        return self.entry.tb_lasti


def stack_of(error: BaseException) -> list[FrameType]:
    """Innermost first, each frame once: one that raises the error again is in the traceback twice."""
    stopped: dict[FrameType, Any] = {}
    entry = error.__traceback__
    while entry is not None:
        if not is_ours(entry.tb_frame.f_code.co_filename):
            stopped[entry.tb_frame] = Stopped(entry)
        entry = entry.tb_next
    return list(reversed(stopped.values()))


def failing_node(frame: FrameType) -> ast.AST | None:
    """The expression that was being evaluated, or else its statement. None if there is no source."""
    statement = statement_at(Location(frame.f_code.co_filename, frame.f_lineno))
    if statement is None:
        return None
    _, end_line, column, end_column = _position(frame.f_code, frame.f_lasti)
    nodes = [node for node in own_nodes(statement) if isinstance(node, ast.expr)]
    # A call that is chained on a later line starts at the method's name, so only its end is sure.
    ending = [node for node in nodes if (node.end_lineno, node.end_col_offset) == (end_line, end_column)]
    exact = (node for node in ending if (node.lineno, node.col_offset) == (frame.f_lineno, column))
    calls = (node for node in reversed(ending) if isinstance(node, ast.Call))
    found = next(itertools.chain(exact, calls), statement)
    return statement if isinstance(getattr(found, "ctx", None), ast.Store) else found


def _position(code: CodeType, offset: int) -> tuple[int | None, ...]:
    return next(itertools.islice(code.co_positions(), max(offset, 0) // 2, None), (None,) * 4)
