"""Findings for a tensor of the program's own that was never moved, with help that fits its line."""

import ast

from torch import Tensor

from torchstray.analysis.history import history_of
from torchstray.analysis.source import binding_of, outer_binding, own_nodes, statement_at
from torchstray.analysis.stack import is_installed
from torchstray.diagnose.blame.calls import made_on_device, stale_device
from torchstray.diagnose.blame.context import MismatchContext
from torchstray.diagnose.findings import describe_change
from torchstray.report.finding import Finding, Location
from torchstray.rules import Rule, remedies
from torchstray.state.tags import site_of

_GIVE_OWN_TENSORS = ("state_dict", "parameters", "named_parameters", "buffers", "named_buffers")


def unmoved_input(
    context: MismatchContext, variable: str, path: str, here: Location, made_at: Location | None
) -> Finding:
    """For a tensor at `path`, which is a variable of the function at `here`, or an item of one."""
    bound = binding_of(variable, here)
    statement, device = statement_at(bound), context.device_code(bound)
    # The failing line itself may be what assigns it, as in `total = total + loss`.
    if bound == here and not isinstance(statement, ast.For):
        bound = binding_of(variable, Location(here.file, here.line - 1))
        statement, device = statement_at(bound), context.device_code(bound)
    if bound is None or (path != variable and _is_empty(statement)):
        bound = made_at or here
        remedy = made_on_device(context, bound, _operation_at(context, bound))
    else:
        where = "first in the loop" if isinstance(statement, ast.For) else "after this line"
        remedy = f"{path} = {path}.to({device})  # {where}"
    return _unmoved(context, path, bound, "Moving a model does not move its inputs and targets.", remedy)


def outside_alias(
    context: MismatchContext, variable: str, path: str, here: Location, tensor: Tensor
) -> Finding | None:
    """For a variable that was a model's own tensor until a move. Moving it too would make a lifeless copy."""
    departure = history_of(tensor).departure
    bound = binding_of(variable, here) or outer_binding(variable, here)
    if departure is None or departure.model() is None or (statement := statement_at(bound)) is None:
        return None
    reads = {node.attr for node in own_nodes(statement) if isinstance(node, ast.Attribute)}
    if reads.isdisjoint({departure.path.rpartition(".")[2], *_GIVE_OWN_TENSORS}):
        return None  # The model was built from it, and not the other way round.
    return context.error(
        bound,
        rule=Rule.STALE_ALIAS,
        message=f"`{path}` is split from `{departure.path}` by {describe_change('move', departure.site)}",
        path=path,
        help=remedies.take_after_move(remedies.quoted(statement)),
    )


def _is_empty(statement: ast.stmt | None) -> bool:
    """Whether it assigns a container that later lines fill."""
    value = getattr(statement, "value", None)
    return value is not None and ast.unparse(value) in ("[]", "{}", "list()", "dict()")


def unmoved_attribute(
    context: MismatchContext,
    path: str,
    made_at: Location | None,
    here: Location,
    holder: str | None,
    tensor: Tensor,
) -> Finding:
    """For a tensor in an attribute of an object that is no module. `holder` is that object's variable."""
    detail, move = "Moving a model does not move what other objects hold.", context.moves.last
    made_at = made_at or here
    if holder in (None, "self"):
        return _unmoved(context, path, made_at, detail, made_on_device(context, made_at))
    is_older = move and all(creation.moves < move.number for creation in history_of(tensor).creations)
    made = binding_of(holder or "", here)
    site: Location | None
    if move and move.site and is_older and not (made and made.line > move.site.line):
        site, when = move.site, describe_change("move", move.site)
    else:
        site, when = made, describe_change("assignment", made) if made else "it is filled"
    remedy = f"{holder} = torchstray.move({holder}, {context.device_code(site)})  # after {when}"
    return _unmoved(context, path, made_at, detail, remedy)


def _unmoved(context: MismatchContext, path: str, location: Location, detail: str, remedy: str) -> Finding:
    return context.error(
        location,
        rule=Rule.DEVICE_MISMATCH,
        message=f"`{path}` is on {context.source}, but meets tensors on {context.target}",
        path=path,
        detail=detail,
        help=remedy,
    )


def blame_last_resort(context: MismatchContext) -> Finding:
    """Blame the line that made a tensor which nothing holds, such as a temporary."""
    sites = [
        *(creation.site for creation in context.creations),
        *(site_of(each.tensor) for each in context.mismatch.misplaced),
    ]
    site = next((site for site in sites if site and not is_installed(site.file)), context.used_at)
    return stale_device(context, context.used_at) or context.error(
        site,
        rule=Rule.DEVICE_MISMATCH,
        message=f"a tensor on {context.source} meets tensors on {context.target} "
        f"in `{context.mismatch.operation}`",
        help=made_on_device(context, site, _operation_at(context, site)),
    )


def _operation_at(context: MismatchContext, site: Location | None) -> str:
    """The factory on this line from which a misplaced tensor came."""
    creations = (
        each for operand in context.mismatch.misplaced for each in history_of(operand.tensor).creations
    )
    return next((each.operation for each in creations if each.site == site and each.operation != "cpu"), "")
