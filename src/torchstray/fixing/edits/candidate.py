"""An edit that may remove a finding."""

import ast
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from torchstray.fixing.code import Statement
from torchstray.lint.diagnostic import Fix
from torchstray.lint.fixes.rewrite import NoSureEditError, Rewrite
from torchstray.lint.safety.verdict import Safe, Unsafe

SAFE = Safe()
_ATOMS = (ast.Name, ast.Attribute, ast.Subscript, ast.Call)


@dataclass(frozen=True)
class Candidate:
    path: str
    fix: Fix
    safety: Safe | Unsafe


def candidate(
    statement: Statement, edit: Callable[[Rewrite], object], safety: Safe | Unsafe = SAFE
) -> Iterator[Candidate]:
    """What `edit` does to the statement's file. Nothing, if it changes nothing or finds no sure way."""
    rewrite = Rewrite(statement.file)
    with suppress(NoSureEditError):
        edit(rewrite)
        if (fix := rewrite.fix(safety)).edits:
            yield Candidate(statement.file.source.name, fix, safety)


def append(rewrite: Rewrite, node: ast.expr, call: str) -> None:
    """Call a method on an expression: `(a + b).to(device)`."""
    source = rewrite.source
    if isinstance(node, _ATOMS):
        rewrite.splice(source.end(node), source.end(node), f".{call}")
    else:
        rewrite.wrap(node, "(", f").{call}")
