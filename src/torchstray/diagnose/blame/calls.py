"""Blaming a tensor that a call of the model made on the wrong device."""

import ast
from collections.abc import Callable, Iterator

from torch import nn

from torchstray.analysis.classes import source_of
from torchstray.analysis.history import Creation
from torchstray.analysis.model_index import ModelIndex
from torchstray.analysis.scopes import node_that_made
from torchstray.analysis.source import (
    calls_in,
    function_at,
    is_memoised,
    reads_attribute,
    statement_at,
)
from torchstray.analysis.spelling import names_device
from torchstray.analysis.stack import Phase
from torchstray.diagnose.blame.context import MismatchContext, history_for
from torchstray.diagnose.findings import as_code, format_location
from torchstray.diagnose.untrained import built_in_forward
from torchstray.report.finding import Finding, Location
from torchstray.rules import Rule, remedies, wording
from torchstray.state.contents import ATOMS
from torchstray.state.reference import Reference, ReferenceKind, subject_of
from torchstray.state.tags import device_of, site_of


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
    """The line at `site`, changed to put its tensor on the device. Unless `whole`, just a factory's call."""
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


def stale_device(context: MismatchContext, site: Location | None) -> Finding | None:
    """Blame a running module that remembers the old device, in a function that reads it."""
    found = attributes_read(context, site, lambda value: names_device(value, context.source))
    for module, name, origin in found:
        if not any(_is_on_target(context, each) for each in context.running_modules):
            return None  # Nothing has moved, so the device was chosen on purpose.
        remedy = remedies.device_property(name)
        if not ModelIndex(module).trained or _is_read_by_constructor(module, name):
            remedy = f"{context.device_code(site)}  # at {format_location(site)}, in place of self.{name}"
        return context.error(
            origin or site,
            rule=Rule.STALE_DEVICE,
            message=f"`{name}` of {type(module).__name__} still says {context.source}, not {context.target}",
            path=context.path_of(module, name),
            detail=f"A move does not update it, so the tensor at {format_location(site)} lands there.",
            help=remedy,
        )
    return None


def _is_on_target(context: MismatchContext, module: nn.Module) -> bool:
    is_moved = context.moves.last_of(module) is not None
    return is_moved or any(device_of(each.value) == context.target for each in ModelIndex(module).registered)


def _is_read_by_constructor(module: nn.Module, name: str) -> bool:
    _, constructor = source_of(type(module)).methods.get("__init__", (None, None))
    reads = (
        node for node in (ast.walk(constructor) if constructor else ()) if isinstance(node, ast.Attribute)
    )
    return any(ast.unparse(node) == f"self.{name}" and isinstance(node.ctx, ast.Load) for node in reads)


def blame_outsiders(context: MismatchContext) -> Iterator[Finding]:
    """Blame a tensor in what a module refers to without owning it, such as a replay buffer."""
    for module, name, origin in attributes_read(
        context, context.used_at, lambda value: type(value) not in ATOMS
    ):
        contents = ModelIndex(vars(module)[name])
        for memory in context.candidates():
            for reference in contents.references_to(memory)[:1]:
                context.close(memory)
                inner = as_code(name, subject_of(reference).path)
                yield context.error(
                    origin,
                    rule=Rule.UNREGISTERED_TENSOR,
                    message=f"`{inner}` is on {context.source}, and no move carries it",
                    path=context.path_of(module, inner),
                    detail=f"`{name}` looks like a dataset or a trainer, so `repair` leaves it alone too.",
                    help=f"self.{inner}.to({context.device_code(None)})  # where it is used",
                )


def attributes_read(
    context: MismatchContext, site: Location | None, matches: Callable[[object], bool]
) -> Iterator[tuple[nn.Module, str, Location | None]]:
    """Those of the running modules that the function at `site` reads, each with the line that sets it."""
    function = function_at(site)
    for module in reversed(context.running_modules):
        for name, value in vars(module).items():
            if matches(value) and reads_attribute(function, name):
                model = ModelIndex(module)
                reference = Reference(value, model.modules[0], ReferenceKind.ATTRIBUTE, name, False)
                yield module, name, model.origins.of(reference).location
