"""Blaming a parameter or buffer on the wrong device: a move is missing, was undone, or was cut short."""

import ast

from torch import nn

from torchstray.analysis.history import history_of
from torchstray.analysis.model_index import ModelIndex
from torchstray.analysis.source import calls_in, data_assignments, function_at, statement_at
from torchstray.analysis.stack import Phase, is_installed
from torchstray.compat.storage import memory_of
from torchstray.diagnose.blame.context import MismatchContext
from torchstray.diagnose.blame.gpus import chooses_device, redirected
from torchstray.diagnose.blame.variables import binding_for, blame_captured_layer, variable_for
from torchstray.diagnose.findings import as_code, describe_change, finding_at
from torchstray.diagnose.keywords import keyword_of, own_files, with_keyword_at
from torchstray.report.finding import Finding, Location, Severity
from torchstray.rules import Rule, remedies, wording
from torchstray.rules.names import MOVES, UPLOADS
from torchstray.rules.overrides import source_skips_super
from torchstray.state.reference import Reference
from torchstray.state.tags import device_of, site_of


def blame_registered(context: MismatchContext, model: ModelIndex, reference: Reference) -> Finding:
    """Blame the largest part of the model that is off the device with this tensor."""
    bypass = bypassing_override(model, reference, f"stayed on {context.source}", **context.evidence)
    if bypass and reference.registered:
        return bypass
    on_target = (each for each in model.registered if device_of(each.value) == context.target)
    moved = {step for each in on_target for step in each.lineage()}
    part = [step for step in reference.lineage() if step not in moved][-1]
    context.explained += [memory_of(each.value) for each in model.registered if part in each.lineage()]
    if part.parent is None and (captured := blame_captured_layer(context, part.value)):
        return captured
    variable = variable_for(context, model.root) or "model"
    name = f"`{as_code(variable, part.path)}`" if part.path.isdigit() else f"`{part.path}`"
    name = name if part.parent else f"`{variable}` ({model.name})"
    location, detail, remedy = (
        _moved_away(context, reference)
        or _replaced(context, model, reference)
        or _not_moved(context, model, part, reference, variable)
    )
    return context.error(
        location,
        rule=Rule.DEVICE_MISMATCH,
        message=f"{name} is on {context.source}, but meets tensors on {context.target}",
        path=part.path or f"{variable}.{next(iter(model.registered), reference).path}",
        detail=detail,
        help=remedy,
    )


_Cause = tuple[Location | None, str, str]
"""The line to change, the detail and the help."""


def _moved_away(context: MismatchContext, reference: Reference) -> _Cause | None:
    """The move that took it off the device again, as for a snapshot or an export."""
    sites = (each.site for each in history_of(reference.value).creations[-1:] if each.operation == "cpu")
    site = next((site for site in sites if site and not is_installed(site.file)), None)
    statement = statement_at(site)
    for call in calls_in(statement):
        match call.func:
            case ast.Attribute(receiver, method) if (
                statement and method in MOVES and _may_be_module(receiver)
            ):
                detail = (
                    f"A module moves in place, so `{remedies.quoted(call)}` takes its weights off "
                    f"{context.target} for all that share them."
                )
                return site, detail, _keep_on_device(context, site, statement, receiver)
    return None


def _keep_on_device(
    context: MismatchContext, site: Location | None, statement: ast.stmt, receiver: ast.expr
) -> str:
    """Move a copy instead. Where later lines expect the module itself on the CPU, move it back."""
    module = receiver
    while isinstance(module, ast.Call) and isinstance(module.func, ast.Attribute) and not module.args:
        module = module.func.value  # As in `model.eval().cpu()`.
    name, function = ast.unparse(module), function_at(site)
    if not _is_only_a_move(statement, module):
        return remedies.edited(statement, receiver, f"copy.deepcopy({ast.unparse(receiver)})")
    if function and name in (each.arg for each in function.args.args) and name != "self":
        return f"{name} = copy.deepcopy({name})  # before this line"
    return f"{name}.to({context.device_code(site)})  # once the work on the CPU is done"


def _may_be_module(receiver: ast.expr) -> bool:
    """False if it is plainly a tensor, as `layer.weight` and `x.detach()` are."""
    return not any(
        getattr(node, "attr", "") in ("weight", "bias", "data", "detach", "clone")
        for node in ast.walk(receiver)
    )


def _is_only_a_move(statement: ast.stmt, module: ast.expr) -> bool:
    """Whether later lines use the module under its old name, and expect it on the CPU."""
    name = ast.unparse(module)
    match statement:
        case ast.Expr(value):
            return ast.unparse(value).startswith(f"{name}.") and not isinstance(module, ast.Call)
        case ast.Assign([target]):
            return ast.unparse(target) == name
    return False


def _replaced(context: MismatchContext, model: ModelIndex, reference: Reference) -> _Cause | None:
    """The line that gave a moved model other memory: `weight.data = ...`, or a load with `assign=True`."""
    if (move := context.moves.last_of(model.root)) is None:
        return None
    history = history_of(reference.value)
    detail = f"This line gives it memory on {context.source}, after {describe_change('move', move.site)}."
    site = history.replacement.site if history.replacement else None
    for call in calls_in(statement_at(site)):
        if keyword_of(call, "assign"):
            return site, detail, with_keyword_at(site, call, "assign", "False")
    if any(each.phase is Phase.CONSTRUCTING for each in history.creations):
        return None
    found = [each for file in own_files(context.stack, reference.value) for each in data_assignments(file)]
    made_there = [each for each in found if each[1] is statement_at(site_of(reference.value))]
    match made_there or found:
        case [(location, statement)]:
            target = ast.unparse(statement.targets[0])
            return location, detail, f"{target} = {remedies.then(statement.value, f'to({target}.device)')}"
    return None


def _not_moved(
    context: MismatchContext, model: ModelIndex, part: Reference, reference: Reference, variable: str
) -> _Cause:
    move = context.moves.last_of(model.root)
    made_at = context.live_objects.modules.site_of(part.value) if isinstance(part.value, nn.Module) else None
    if part.parent is None:
        location = (move.site if move else None) or made_at or site_of(reference.value)
        detail = f"It was not moved to {context.target} before this call."
    else:
        location = made_at or site_of(reference.value)
        detail = f"The rest of {model.name} is on {context.target}."
        detail += f" This part was set or moved after {describe_change('move', move.site)}." if move else ""
    device, statement = context.device_code(location), statement_at(location)
    is_whole = not move and part.parent is None
    named = binding_for(context, model.root) if is_whole else None
    # A function that builds or loads models may serve others too, so its caller is the one to move it.
    if named and (
        function_at(named[1]) is not function_at(location) or not _construction(statement, part.value)
    ):
        name, bound = named
        return bound, detail, f"{name}.to({context.device_code(bound)})  # after this line"
    if move and part.parent is None and statement:
        for call in calls_in(statement) if context.source.type == context.target.type else ():
            if remedies.called_name(call) in UPLOADS and chooses_device(call):
                detail = f"This line moves it to {context.source}."
                return location, detail, remedies.edited(statement, call, redirected(call, device))
    elif statement and (built := _construction(statement, part.value)):
        return location, detail, remedies.edited(statement, built, remedies.then(built, f"to({device})"))
    when = "after its last change" if part.parent else "before it is used"
    return location, detail, f"{variable}.to({context.device_code(None)})  # {when}"


def _construction(statement: ast.stmt | None, module: object) -> ast.Call | None:
    """The one call in the statement that builds a module of this class, or copies one."""
    named = [(remedies.called_name(call), call) for call in calls_in(statement)]
    calls = [call for name, call in named if name == type(module).__name__]
    # `torchmetrics.Accuracy(...)` gives a `MulticlassAccuracy`.
    calls = calls or [c for name, c in named if name[:1].isupper() and type(module).__name__.endswith(name)]
    calls = calls or [call for name, call in named if name == "deepcopy"]
    return calls[0] if len(calls) == 1 and isinstance(module, nn.Module) else None


def bypassing_override(
    model: ModelIndex, reference: Reference, message_tail: str, **evidence: object
) -> Finding | None:
    """Blame a `to` or `cuda` above a registered tensor that never hands over to `nn.Module`'s."""
    for step in reversed(list(reference.lineage())[1:]):
        methods = model.origins.source_of(step.value).methods
        for name in (name for name in (*UPLOADS, "_apply") if name in methods):
            location, function = methods[name]
            if source_skips_super(function):
                return finding_at(
                    location,
                    rule=Rule.BYPASSED_TO,
                    severity=Severity.ERROR,
                    message=f"`{reference.path}` {message_tail}, "
                    f"because `{type(step.value).__name__}.{name}` skips it",
                    path=reference.path,
                    detail=wording.SKIPS_SUPER.format(method=name),
                    help=remedies.call_super(name),
                    **evidence,
                )
    return None
