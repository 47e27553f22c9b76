"""Blaming a tensor that a call of the model made on the wrong device."""

import ast
from collections.abc import Iterator

from torchstray.analysis.history import Creation
from torchstray.analysis.scopes import node_that_made
from torchstray.analysis.source import calls_in, function_at, is_memoised, statement_at
from torchstray.analysis.stack import Phase
from torchstray.diagnose.blame.attributes import stale_device
from torchstray.diagnose.blame.context import MismatchContext, history_for
from torchstray.diagnose.untrained import built_in_forward
from torchstray.report.finding import Finding, Location
from torchstray.rules import Rule, remedies, wording
from torchstray.state.tags import site_of


def blame_creations(context: MismatchContext) -> Iterator[Finding]:
    computing = [creation for creation in context.creations if creation.phase.is_computing]
    for creation in computing:
        in_layer = creation.phase is Phase.CONSTRUCTING_IN_FORWARD
        yield (
            built_in_forward(creation.site, **context.evidence)
            if in_layer
            else made_by_a_call(context, creation)
        )
    for memory in context.candidates():
        creations = history_for(memory).creations
        if creations and all(creation in computing for creation in creations):
            context.forget(memory)
    context.creations = [creation for creation in context.creations if creation not in computing]


def made_by_a_call(context: MismatchContext, creation: Creation) -> Finding:
    """Blame a tensor that was made on the CPU, or copied there, while the model ran."""
    if stale := stale_device(context, creation.site):
        return stale
    if creation.operation == "cpu":
        return context.error(
            creation.site,
            rule=Rule.DEVICE_MISMATCH,
            message=f"a tensor is copied to {context.source}, and then meets tensors on {context.target}",
            help=made_on_device(context, creation.site),
        )
    if (function := function_at(creation.site)) and is_memoised(function):
        return context.error(
            creation.site,
            rule=Rule.STALE_CACHE,
            message=f"a memoised function still returns the tensor that it made on {context.source}",
            detail=wording.MEMOISED,
            help=remedies.key_by_device(function.name),
        )
    return context.error(
        creation.site,
        rule=Rule.DEFAULT_DEVICE_TENSOR,
        message=f"`{creation.operation}` makes a tensor on {context.source} "
        f"while the model runs on {context.target}",
        help=made_on_device(context, creation.site, creation.operation, whole=False),
    )


def _download_in(statement: ast.stmt) -> tuple[ast.Call, str] | None:
    """Its `x.cpu()` and the code for `x`, unless the copy is there for NumPy."""
    for call in calls_in(statement):
        match call:
            case ast.Call(ast.Attribute(receiver, "cpu")) if "numpy" not in ast.unparse(statement):
                return call, ast.unparse(receiver)
    return None


def made_on_device(
    context: MismatchContext, site: Location | None, operation: str = "", *, whole: bool = True
) -> str:
    """The line at `site`, changed to put its tensor on the device.

    With `whole=False`, a line with one call of the factory `operation` gives only that call.
    """
    statement, device = statement_at(site), context.device_code(site)
    if statement is None:
        return f"tensor = tensor.to({device})"
    if download := _download_in(statement):
        return remedies.edited(statement, *download)
    made = [
        node_that_made(each.tensor) for each in context.mismatch.misplaced if site_of(each.tensor) == site
    ]
    is_tuple = isinstance(getattr(statement, "value", None), ast.Tuple)  # Such as an LSTM's two states.
    calls = calls_in(ast.Expr(made[0]) if made and made[0] and not is_tuple else statement)
    factories = [
        call for call in calls if operation and remedies.called_name(call) == operation and call.args
    ]
    if factories:
        edits: dict[ast.AST, str] = {call: remedies.with_device(call, device) for call in factories}
        return remedies.all_edited(statement, edits) if whole or len(edits) > 1 else edits[factories[0]]
    node = next(filter(None, made), None) or getattr(statement, "value", None)
    if node is None:
        return f"tensor = tensor.to({device})"
    return remedies.edited(statement, node, remedies.then(node, f"to({device})"))
