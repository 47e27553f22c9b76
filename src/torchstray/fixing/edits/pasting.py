"""The last resort: the finding's own help, pasted where it says."""

import ast
from collections.abc import Iterator
from difflib import SequenceMatcher
from functools import partial

from torchstray.fixing.code import Statement
from torchstray.fixing.edits.at_origin import insert_ahead_of
from torchstray.fixing.edits.candidate import Candidate, candidate
from torchstray.fixing.edits.fault import Fault
from torchstray.lint.fixes.rewrite import Rewrite, require
from torchstray.lint.safety.verdict import Unsafe

_PASTED = Unsafe("it is the finding's help, which only this run has checked")
_LEAST_LIKENESS = 0.6
_NOT_PORTABLE = ("torchstray", "...", "cuda", "xla", "mps")


def paste_help(fault: Fault) -> Iterator[Candidate]:
    """Only help of one line that needs nothing but torch, and names no device that the line does not."""
    code, _, comment = fault.finding.help.partition("  # ")
    try:
        (node,) = ast.parse(code).body
    except (SyntaxError, ValueError):
        return
    for statement in filter(None, (fault.blamed, fault.use)):
        old = statement.text(statement.node)
        if "\n" not in code and not any(word in code and word not in old for word in _NOT_PORTABLE):
            yield from candidate(statement, partial(_paste, statement, node, code, comment), _PASTED)


def _paste(statement: Statement, node: ast.stmt, code: str, comment: str, rewrite: Rewrite) -> None:
    if comment.startswith(("after this line", "after the move", "first in the loop")):
        require(statement.following)
        insert_ahead_of(rewrite, statement.following[0], code)
    else:
        likeness = SequenceMatcher(None, ast.unparse(statement.node), ast.unparse(node)).ratio()
        require(type(node) is type(statement.node) and not hasattr(node, "body"))
        require(_LEAST_LIKENESS <= likeness < 1)
        rewrite.replace(statement.node, code)
