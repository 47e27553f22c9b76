"""Findings for a tensor of the program's own that was never moved, with help that fits its line."""

import ast

from torch import Tensor

from torchstray.analysis.history import history_of
from torchstray.analysis.scopes import assigned_to, is_a
from torchstray.analysis.source import (
    binding_of,
    function_at,
    mentions,
    only_global_binding,
    outer_binding,
    own_nodes,
    statement_at,
)
from torchstray.analysis.stack import is_installed
from torchstray.diagnose.blame.calls import made_on_device, stale_device
from torchstray.diagnose.blame.context import MismatchContext
from torchstray.diagnose.findings import as_code, describe_change
from torchstray.report.finding import Finding, Location
from torchstray.rules import Rule, remedies
from torchstray.state.reference import Reference
from torchstray.state.tags import site_of

_GIVE_OWN_TENSORS = ("state_dict", "parameters", "named_parameters", "buffers", "named_buffers")


def unmoved_input(
    context: MismatchContext, variable: str, reference: Reference, here: Location, made_at: Location | None
) -> Finding:
    """For a tensor that is a variable of the function at `here`, or an item of one."""
    path, bound = as_code(variable, reference.path), _binding_before_use(variable, here)
    statement, device = statement_at(bound), context.device_code(bound)
    if bound is None or (reference.parent and _is_empty(assigned_to(variable, statement))):
        bound = made_at or here
        remedy = made_on_device(context, bound, _operation_at(context, bound))
    elif isinstance(statement, ast.Assign) and (factory := _factory(statement, reference)):
        remedy = remedies.edited(statement, factory, remedies.with_device(factory, device))
    else:
        where = "first in the loop" if isinstance(statement, ast.For) else "after this line"
        remedy = f"{_moved_items(variable, reference, device, here)}  # {where}"
    return _unmoved(context, path, bound, "Moving a model does not move its inputs and targets.", remedy)


def _binding_before_use(variable: str, here: Location) -> Location | None:
    """The line that gave the variable its value: one of this function's, or else a global's only one."""
    bound = binding_of(variable, here)
    # The failing line itself may be what assigns it, as in `total = total + loss`.
    if bound == here and not isinstance(statement_at(bound), ast.For):
        bound = binding_of(variable, Location(here.file, here.line - 1))
    return bound or only_global_binding(variable, here)


def _factory(statement: ast.Assign, reference: Reference) -> ast.Call | None:
    """The call, in `x = torch.zeros(3)`. Made on the device, the tensor needs no copy and stays a leaf."""
    call, creations = statement.value, history_of(reference.value).creations
    if reference.parent or not isinstance(call, ast.Call) or not isinstance(statement.targets[0], ast.Name):
        return None
    made = ((each.operation, statement_at(each.site)) for each in creations)
    is_factory = (remedies.called_name(call), statement) in made and ast.unparse(call.func).startswith(
        "torch."
    )
    return call if is_factory else None


def _moved_items(variable: str, reference: Reference, device: str, here: Location) -> str:
    """Code that moves the tensor. In a container that is not read by name, its fellows would fail next."""
    path, holder = as_code(variable, reference.path), reference.parent
    if holder is None:
        return f"{path} = {path}.to({device})"
    items, name = holder.value, as_code(variable, holder.path)
    is_read_by_name = type(reference.key) is str and mentions(reference.key, here.file)
    values = dict.values(items) if is_a(items, dict) else items if type(items) in (list, tuple) else [None]
    is_flat = all(is_a(each, Tensor) for each in values)
    is_frozen = any(step.parent and is_a(step.parent.value, tuple) for step in holder.lineage())
    if is_flat and not is_frozen and not is_read_by_name:
        return f"{name} = {remedies.each_moved(name, type(items), device)}"
    if is_frozen or is_a(items, tuple) or holder.parent:
        return f"{variable} = torchstray.move({variable}, {device})"
    return f"{path} = {path}.to({device})"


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


def _is_empty(value: ast.expr | None) -> bool:
    """Whether it is a container that later lines fill."""
    match value:
        case ast.List(items) | ast.Dict(values=items):
            return all(map(_is_empty, items))
        case ast.Call(args=[] | [ast.Name("list")]):
            return remedies.called_name(value) in ("list", "dict", "deque", "defaultdict", "OrderedDict")
    return False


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
    site = move.site if move and is_older and _is_between(move.site, made, here) else None
    if site:
        where = f"after {describe_change('move', site)}"
    elif site := made or only_global_binding(holder or "", here):
        where = f"after {describe_change('assignment', site)}"
        if isinstance(statement_at(site), ast.For):
            where = f"first in {describe_change('loop', site)}"
    else:
        site, where = here, f"before {describe_change('use', here)}"
    remedy = f"{holder} = torchstray.move({holder}, {context.device_code(site)})  # {where}"
    return _unmoved(context, path, made_at, detail, remedy)


def _is_between(line: Location | None, first: Location | None, last: Location) -> bool:
    """Whether the three lines are in one function, and in this order."""
    if line is None or first is None or line.file != last.file:
        return False
    return function_at(line) is function_at(last) and first.line <= line.line < last.line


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
