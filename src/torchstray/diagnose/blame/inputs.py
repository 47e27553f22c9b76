"""Findings for a tensor of the program's own that was never moved, with help that fits its line."""

import ast
import inspect
from types import FunctionType

from torch import Tensor

from torchstray.analysis.bindings import binding_that_ran
from torchstray.analysis.classes import source_of
from torchstray.analysis.history import history_of
from torchstray.analysis.scopes import assigned_to, is_a
from torchstray.analysis.source import (
    binding_of,
    calls_in,
    function_at,
    mentions,
    only_global_binding,
    outer_binding,
    own_nodes,
    statement_at,
)
from torchstray.analysis.stack import is_installed
from torchstray.diagnose.blame.attributes import stale_device
from torchstray.diagnose.blame.calls import made_on_device
from torchstray.diagnose.blame.context import MismatchContext
from torchstray.diagnose.findings import as_code, describe_change
from torchstray.report.finding import Finding, Location
from torchstray.rules import Rule, remedies
from torchstray.state.reference import Reference
from torchstray.state.tags import site_of

_INPUTS_STAY = "Moving a model does not move its inputs and targets."
_GIVE_OWN_TENSORS = ("state_dict", "parameters", "named_parameters", "buffers", "named_buffers")


def unmoved_input(
    context: MismatchContext, variable: str, reference: Reference, here: Location, made_at: Location | None
) -> Finding:
    """For a tensor that is a variable of the function at `here`, or an item of one."""
    path, bound = as_code(variable, reference.path), binding_that_ran(variable, here, reference.value)
    statement, device = statement_at(bound), context.device_code(bound)
    if inline := _moved_in_comprehension(variable, reference, here, context.device_code(here)):
        bound, remedy = here, inline
    elif bound is None or (reference.parent and _is_empty(assigned_to(variable, statement))):
        bound = made_at or here
        remedy = made_on_device(context, bound, _operation_at(context, bound))
    elif isinstance(statement, ast.Assign) and (factory := _factory(statement, reference)):
        remedy = remedies.edited(statement, factory, remedies.with_device(factory, device))
    else:
        remedy = f"{_moved_items(variable, reference, device, here)}  # {_following(statement)}"
    return _unmoved(context, path, bound, _INPUTS_STAY, remedy)


def _moved_in_comprehension(variable: str, reference: Reference, here: Location, device: str) -> str | None:
    """The statement, with a variable of its own comprehension moved wherever it is read."""
    if (statement := statement_at(here)) is None:
        return None
    nodes = list(own_nodes(statement))
    targets = (
        each for loop in nodes if isinstance(loop, ast.comprehension) for each in ast.walk(loop.target)
    )
    if variable not in (getattr(each, "id", None) for each in targets):
        return None
    moved = f"torchstray.move({variable}, {device})" if reference.parent else f"{variable}.to({device})"
    reads = (each for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Load))
    return remedies.all_edited(statement, {each: moved for each in reads if each.id == variable})


def _following(statement: ast.stmt | None) -> str:
    """Where the code goes that moves what the statement assigns."""
    return "first in the loop" if isinstance(statement, ast.For) else "after this line"


def unmoved_batch(
    context: MismatchContext, variable: str, reference: Reference, here: Location
) -> Finding | None:
    """For a tensor in an object that has a `to` of its own: it was not called, or it leaves this one out."""
    root = list(reference.lineage())[-1]
    bound = binding_that_ran(variable, here, reference.value)
    if bound is None or not is_a(inspect.getattr_static(type(root.value), "to", None), FunctionType):
        return None
    path, statement = as_code(variable, reference.path), statement_at(bound)
    if not any(remedies.called_name(call) == "to" for call in calls_in(statement)):
        remedy = f"{variable} = {variable}.to({context.device_code(bound)})  # {_following(statement)}"
        return _unmoved(context, path, bound, _INPUTS_STAY, remedy)
    location, method = source_of(type(root.value)).methods.get("to", (None, None))
    if location is None or method is None or is_installed(location.file) or reference.parent is not root:
        return None
    field, last = f"self.{reference.path}", method.body[-1]
    moved = f"{field}.to({next((each.arg for each in method.args.args[1:]), '*args, **kwargs')})"
    read = next((node for node in own_nodes(last) if ast.unparse(node) == field), None)
    remedy = remedies.edited(last, read, moved) if read else f"{field} = {moved}  # before this line"
    detail = f"`{type(root.value).__name__}.to` leaves it out."
    return _unmoved(context, path, Location(location.file, last.lineno), detail, remedy)


def _factory(statement: ast.Assign, reference: Reference) -> ast.Call | None:
    """The call in `x = torch.zeros(3)`, or in `x = nn.Parameter(torch.zeros(3))`: a copy would be no leaf."""
    creations = history_of(reference.value).creations
    if reference.parent or not isinstance(statement.targets[0], ast.Name):
        return None
    made = [(each.operation, statement_at(each.site)) for each in creations]
    for call in calls_in(statement):
        is_factory = (
            ast.unparse(call.func).startswith("torch.") and (remedies.called_name(call), statement) in made
        )
        if is_factory and (call is statement.value or reference.value.requires_grad):
            return call
    return None


def _moved_items(variable: str, reference: Reference, device: str, here: Location) -> str:
    """Code that moves the tensor, or its whole container if the other items would fail next."""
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
    """For a variable that was a model's own tensor until a move. A moved copy would not follow the model."""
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
    maker = function_at(made_at)
    # A method such as `reset` would make it on the CPU again after a move of its object.
    is_made_again = maker and maker.name != "__init__" and ast.unparse(maker.args).startswith("self")
    if holder in (None, "self") or is_made_again:
        remedy = made_on_device(context, made_at, _operation_at(context, made_at))
        return _unmoved(context, path, made_at, detail, remedy)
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
