"""Finding the call that has a setting, such as a loader's `pin_memory=True`, and changing it."""

import ast
from types import FrameType

from torch import Tensor

from torchstray.analysis.source import binding_of, calls_to, names_read_at, statement_at
from torchstray.analysis.stack import is_installed, user_location
from torchstray.report.finding import Location
from torchstray.rules import remedies
from torchstray.state.tags import site_of


def keyword_of(call: ast.Call, name: str) -> ast.keyword | None:
    return next((keyword for keyword in call.keywords if keyword.arg == name), None)


def with_keyword_at(location: Location | None, call: ast.Call | None, name: str, value: str) -> str:
    """The statement at `location`, with a keyword of one of its calls set. Without one, a loader's."""
    if call is None or (statement := statement_at(location)) is None:
        return f"DataLoader(..., {name}={value})"
    return remedies.edited(statement, call, remedies.with_keyword(call, name, value))


def loader_call(
    stack: list[FrameType], option: str, *operands: Tensor
) -> tuple[Location | None, ast.Call | None]:
    """The call that switches a loader's option on. Of several, one that the failing line reads from."""
    here = user_location(stack)
    bound = [binding_of(name, here) for name in names_read_at(here)] if here else []
    nearest = [statement_at(line) for line in (here, *bound)]
    found = [
        (location, call)
        for file in own_files(stack, *operands)
        for location, call in calls_to(("DataLoader", "dict"), file)
        if (setting := keyword_of(call, option)) and getattr(setting.value, "value", True)
    ]
    found.sort(key=lambda each: statement_at(each[0]) not in nearest)
    return found[0] if found else (None, None)


def own_files(stack: list[FrameType], *operands: Tensor) -> list[str]:
    """The user's files that have a part in the call, or that made its operands."""
    sites = filter(None, map(site_of, operands))
    files = [*(frame.f_code.co_filename for frame in stack), *(site.file for site in sites)]
    return [file for file in dict.fromkeys(files) if not is_installed(file)]
