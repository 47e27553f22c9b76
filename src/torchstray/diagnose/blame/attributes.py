"""Blaming a running module's attribute that the failing code reads: a stale device, or a dataset."""

import ast
from collections.abc import Callable, Iterator

from torch import nn

from torchstray.analysis.classes import source_of
from torchstray.analysis.model_index import ModelIndex
from torchstray.analysis.source import function_at, reads_attribute
from torchstray.analysis.spelling import names_device
from torchstray.diagnose.blame.context import MismatchContext
from torchstray.diagnose.findings import as_code, format_location
from torchstray.report.finding import Finding, Location
from torchstray.rules import Rule, remedies
from torchstray.state.contents import ATOMS
from torchstray.state.reference import Reference, ReferenceKind, subject_of
from torchstray.state.tags import device_of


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


def blame_unowned(context: MismatchContext) -> Iterator[Finding]:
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
    """The running modules' attributes that the function at `site` reads, each with the line that sets it."""
    function = function_at(site)
    for module in reversed(context.running_modules):
        for name, value in vars(module).items():
            if matches(value) and reads_attribute(function, name):
                model = ModelIndex(module)
                reference = Reference(value, model.modules[0], ReferenceKind.ATTRIBUTE, name, False)
                yield module, name, model.origins.of(reference).location
