"""Blaming a tensor that a call of the model made on the wrong device."""

import ast
from collections.abc import Callable, Iterator

import torch
from torch import nn

from torchstray.analysis.history import Creation
from torchstray.analysis.model_index import ModelIndex
from torchstray.analysis.source import (
    Function,
    function_at,
    is_memoised,
    own_nodes,
    reads_attribute,
    statement_at,
)
from torchstray.analysis.stack import Phase
from torchstray.diagnose.blame.context import MismatchContext, history_for
from torchstray.diagnose.findings import as_code, format_location
from torchstray.diagnose.untrained import built_in_forward
from torchstray.report.finding import Finding, Location
from torchstray.rules import Rule, remedies, wording
from torchstray.state.contents import ATOMS
from torchstray.state.reference import Reference, ReferenceKind, subject_of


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
    if stale := stale_device(context, creation.site):
        return stale
    if creation.operation == "cpu":
        return context.error(
            creation.site,
            rule=Rule.DEVICE_MISMATCH,
            message=f"a tensor is copied to {context.source}, and then meets tensors on {context.target}",
            help="tensor = tensor.to(x.device)  # bring it back, or leave it on the device",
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
        help=_with_device(creation),
    )


def _with_device(creation: Creation) -> str:
    """The call that made the tensor, with a device that its function can see."""
    statement, function = statement_at(creation.site), function_at(creation.site)
    device = _device_in(function) if function else "x.device"
    for node in own_nodes(statement) if statement else ():
        if isinstance(node, ast.Call) and getattr(node.func, "attr", None) == creation.operation:
            return remedies.with_device(node, device)
    if isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Call):
        return f"{ast.unparse(statement)}.to({device})"
    return f"tensor = tensor.to({device})"


def _device_in(function: Function) -> str:
    """Code for the device of the first argument that is used like a tensor, or else of the module."""
    arguments = [each.arg for each in function.args.args]
    dotted = {
        getattr(node.value, "id", None) for node in ast.walk(function) if isinstance(node, ast.Attribute)
    }
    for name in (name for name in arguments if name not in ("self", "cls", "ctx")):
        if function.name == "forward" or name in dotted:
            return f"{name}.device"
    return "next(self.parameters()).device" if "self" in arguments else "x.device"


def stale_device(context: MismatchContext, site: Location | None) -> Finding | None:
    """Blame a running module that remembers the old device, in a function that reads it."""
    for module, name, origin in _attributes_read(
        context, site, lambda value: _names_device(value, context.source)
    ):
        return context.error(
            origin or site,
            rule=Rule.STALE_DEVICE,
            message=f"`{name}` of {type(module).__name__} still says {context.source}, not {context.target}",
            path=context.path_of(module, name),
            detail=f"A move does not update it, so the tensor at {format_location(site)} lands there.",
            help=remedies.device_property(name),
        )
    return None


def blame_generator(context: MismatchContext) -> Finding:
    found = _attributes_read(context, context.used_at, lambda value: isinstance(value, torch.Generator))
    path, origin = next(((context.path_of(module, name), at) for module, name, at in found), (None, None))
    subject = f"the generator `{path}`" if path else "a generator"
    return context.error(
        origin,
        rule=Rule.DEVICE_MISMATCH,
        message=f"{subject} is for another device, "
        f"and `{context.mismatch.operation}` draws on {context.target}",
        path=path,
        detail="A generator draws only on the device that it was made for, and no move changes that.",
        help="torch.Generator(device)  # or draw on the generator's device, and move the result",
    )


def blame_outsiders(context: MismatchContext) -> Iterator[Finding]:
    """Blame a tensor in what a module refers to without owning it, such as a replay buffer."""
    for module, name, origin in _attributes_read(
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
                    help=f"self.{inner}.to(x.device)  # where it is used",
                )


def _attributes_read(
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


def _names_device(value: object, device: torch.device) -> bool:
    return type(value) in (str, type(device)) and str(value) in (str(device), str(device).removesuffix(":0"))
