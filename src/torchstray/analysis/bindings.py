"""Which assignment gave a variable its tensor, where the source has several."""

import ast

from torch import Tensor

from torchstray.analysis.history import history_of
from torchstray.analysis.scopes import assigned_to
from torchstray.analysis.source import (
    bindings_of,
    calls_in,
    enclosing,
    only_global_binding,
    spans,
    statement_at,
)
from torchstray.report.finding import Location
from torchstray.rules.names import UPLOADS
from torchstray.rules.remedies import called_name
from torchstray.state.tags import site_of


def binding_that_ran(variable: str, here: Location, tensor: Tensor) -> Location | None:
    """The line that gave the variable this unmoved tensor, or what holds it, before it was used `here`.

    Of the lines in branches, it is one that made the tensor, or else the last that does not move anything.
    """
    using = statement_at(here)
    sites = [site_of(tensor), *(each.site for each in history_of(tensor).creations)]
    makers = [statement_at(site) for site in sites]
    possible: list[Location] = []
    for bound in bindings_of(variable, here):
        statement = statement_at(bound)
        # The failing line itself may be what assigns it, as in `total = total + loss`.
        if statement is using and not isinstance(statement, ast.For):
            continue
        if statement in makers:
            return bound
        if not _may_be_skipped(bound, here):
            return possible[0] if possible else bound
        if not _uploads(assigned_to(variable, statement)):
            possible.append(bound)
    return possible[0] if possible else only_global_binding(variable, here)


def _may_be_skipped(line: Location, here: Location) -> bool:
    """Whether the line is in a branch that `here` is not in."""
    for statement in enclosing(line):
        match statement:
            case ast.If(body=body, orelse=orelse):
                branches = [body, orelse]
            case ast.Try(handlers=handlers):
                branches = [each.body for each in handlers]
            case ast.Match(cases=cases):
                branches = [each.body for each in cases]
            case _:
                continue
        if any(_has(branch, line) and not _has(branch, here) for branch in branches):
            return True
    return False


def _has(block: list[ast.stmt], location: Location) -> bool:
    return any(spans(statement, location.line) for statement in block)


def _uploads(value: ast.expr | None) -> bool:
    calls = calls_in(ast.Expr(value)) if value else []
    keywords = (keyword.arg for call in calls for keyword in call.keywords)
    return "device" in keywords or any(called_name(call) in UPLOADS for call in calls)
