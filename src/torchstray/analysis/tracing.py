"""Following a tensor back through the source, where no history is kept: on a device."""

import ast
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from torch import Tensor, nn

from torchstray.analysis.scopes import Scope, is_a
from torchstray.analysis.source import binding_of, function_at, names_read_at, statement_at
from torchstray.analysis.stack import is_installed, location_of
from torchstray.report.finding import Location
from torchstray.state.tags import site_of

_MOST_LINES = 32


def lines_behind(
    tensor: Tensor, stack: list[FrameType], is_alike: Callable[[Tensor], bool]
) -> Iterator[tuple[Location, ast.stmt]]:
    """The line that made the tensor, and then those that made what each line reads, nearest first.

    A variable whose value can still be read is followed only if that value `is_alike`.
    """
    pending, seen = [site_of(tensor)], set[Location]()
    while pending and len(seen) < _MOST_LINES:
        location = pending.pop(0)
        if location in seen or location is None or (statement := statement_at(location)) is None:
            continue
        seen.add(location)
        if not is_installed(location.file):
            yield location, statement
        scope = scope_at(location, stack)
        for name in _inputs(statement, location):
            bound = binding_of(name, Location(location.file, statement.lineno - 1))
            value: Any = scope.value(ast.Name(name)) if scope else None
            is_current = scope and binding_of(name, scope.location) == bound
            if is_current and is_a(value, Tensor):
                pending += [site_of(value)] if is_alike(value) else []
            elif not is_a(value, nn.Module):
                pending.append(bound)


def scope_at(location: Location, stack: list[FrameType]) -> Scope | None:
    """The variables of the function that has this line, if it is still running."""
    function = function_at(location)
    frames = (frame for frame in stack if frame.f_code.co_filename == location.file)
    return next((Scope.of(frame) for frame in frames if function_at(location_of(frame)) is function), None)


def _inputs(statement: ast.stmt, location: Location) -> list[str]:
    match statement:
        case ast.AugAssign(ast.Name(name)):
            return [name, *names_read_at(location)]
    return names_read_at(location)
