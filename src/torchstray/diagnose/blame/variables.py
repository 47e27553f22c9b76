"""Blaming a tensor in one of the program's variables: an input or a global."""

import ast
import re
from collections.abc import Iterator
from types import FrameType, FunctionType, ModuleType, SimpleNamespace

from torch import Tensor, nn

from torchstray.analysis.classes import source_of
from torchstray.analysis.model_index import ModelIndex
from torchstray.analysis.source import (
    binding_of,
    defaulted_arguments,
    first_assignment,
    names_read_at,
    outer_binding,
    statement_at,
)
from torchstray.analysis.stack import location_of, variables_of
from torchstray.analysis.strays import rule_for_holder
from torchstray.compat.frames import is_internal
from torchstray.compat.modules import CALL_CODE
from torchstray.diagnose.blame.attributes import stale_device
from torchstray.diagnose.blame.context import MismatchContext
from torchstray.diagnose.blame.inputs import outside_alias, unmoved_attribute, unmoved_batch, unmoved_input
from torchstray.diagnose.findings import as_code
from torchstray.report.finding import Finding, Location
from torchstray.rules import Rule, remedies, wording
from torchstray.state.reference import Reference, ReferenceKind, subject_of


def blame_variables(context: MismatchContext) -> Iterator[Finding]:
    for frame, names in _searches(context):
        variables = variables_of(frame)
        for name in dict.fromkeys(names):
            value = variables.get(name, frame.f_globals.get(name))
            if next(context.candidates(), None) is None:
                return
            # What a function keeps is that function's stray, and is found from its own frame.
            passed_over = (nn.Module,) if _is_captured(context, frame, name) else (nn.Module, FunctionType)
            if not issubclass(type(value), passed_over):
                yield from _blame_variable(context, frame, name, value)


def _searches(context: MismatchContext) -> Iterator[tuple[FrameType, list[str]]]:
    """Where to look, in order: the caller's inputs, what the model's code captures, and the rest."""
    for frame in context.own_frames:
        if not _is_in_a_call(context, frame):
            yield frame, names_read_at(location_of(frame))
    for frame in reversed(context.user_frames):
        yield frame, [name for name in _all_names(frame) if _is_captured(context, frame, name)]
    for frame in context.own_frames:
        yield frame, [*names_read_at(location_of(frame)), *_all_names(frame)]


def _all_names(frame: FrameType) -> list[str]:
    return [*frame.f_code.co_names, *frame.f_code.co_freevars, *frame.f_code.co_varnames]


def _blame_variable(
    context: MismatchContext, frame: FrameType, name: str, value: object
) -> Iterator[Finding]:
    contents, here = ModelIndex(_parts_named_in(frame, value)), location_of(frame)
    for memory in context.candidates():
        for reference in contents.references_to(memory)[:1]:
            if any(step.key == "param_groups" for step in reference.lineage()):
                continue  # An optimizer only refers to it, and cannot move it.
            context.close(memory)
            subject = subject_of(reference)
            path = as_code(name, subject.path)
            made_at = contents.origins.of(subject, reference.value).location
            made_at = None if made_at and is_internal(made_at.file) else made_at
            if alias := outside_alias(context, name, path, here, reference.value):
                yield alias
            elif _is_captured(context, frame, name):
                yield _captured(context, path, made_at or _definition(name, value, subject, here), subject)
            elif any(
                step.slot not in (ReferenceKind.ROOT, ReferenceKind.ITEM) for step in reference.lineage()
            ):
                holder = name if contents.root is value else None
                yield (
                    stale_device(context, here)
                    or (unmoved_batch(context, name, reference, here) if holder else None)
                    or unmoved_attribute(context, path, made_at, here, holder, reference.value)
                )
            else:
                yield stale_device(context, context.used_at) or unmoved_input(
                    context, name, reference, here, made_at
                )


def _parts_named_in(frame: FrameType, value: object) -> object:
    """What the frame reads of a class or an imported module, which the walk does not enter."""
    if not issubclass(type(value), type | ModuleType):
        return value
    read = {name: held for name in frame.f_code.co_names if (held := vars(value).get(name)) is not None}
    return SimpleNamespace(**read)


def _definition(name: str, value: object, reference: Reference, here: Location) -> Location | None:
    """The line that defines a tensor older than the simulation, going by the source alone."""
    attribute = next(
        (str(step.key) for step in reference.lineage() if step.parent and not step.parent.parent), ""
    )
    if isinstance(value, type):
        return next(
            (store.location for store in source_of(value).stores if store.chain == (attribute,)), None
        )
    if isinstance(value, ModuleType):
        return first_assignment(attribute, vars(value).get("__file__") or "")
    if isinstance(value, FunctionType):
        code = value.__code__
        filled_at = first_assignment(re.escape(f"{name}.{attribute}"), code.co_filename)
        return filled_at or Location(code.co_filename, code.co_firstlineno)
    return outer_binding(name, here)


def _is_captured(context: MismatchContext, frame: FrameType, name: str) -> bool:
    """Whether a module's code reads it from a global, a closure or a default, and not from its caller."""
    return _is_in_a_call(context, frame) and (
        name not in frame.f_code.co_varnames or name in defaulted_arguments(location_of(frame))
    )


def _is_in_a_call(context: MismatchContext, frame: FrameType) -> bool:
    return any(outer.f_code is CALL_CODE for outer in context.stack[context.stack.index(frame) :])


def _captured(context: MismatchContext, path: str, location: Location | None, subject: Reference) -> Finding:
    is_tensor = isinstance(subject.value, Tensor)
    return context.error(
        location,
        rule=Rule.UNREGISTERED_TENSOR if is_tensor else rule_for_holder(subject.value),
        message=f"`{path}` is on {context.source}, and no move carries it: it belongs to no module",
        path=path,
        detail=wording.CONSTANT if is_tensor and not subject.value.requires_grad else "",
        help=remedies.move_at_use(path, context.device_code(None), is_tensor=is_tensor),
    )


def variable_for(context: MismatchContext, value: object) -> str | None:
    """What the program calls it: a variable, or else a way to it from one, such as `agent.target`."""
    variables = [pair for frame in context.own_frames for pair in variables_of(frame).items()]
    if name := next((name for name, held in variables if held is value and name != "self"), None):
        return name
    paths = (
        as_code(name, reference.path)
        for frame in reversed(context.own_frames)
        for name in names_read_at(location_of(frame))
        for held in [variables_of(frame).get(name, frame.f_globals.get(name))]
        for reference in ModelIndex(_parts_named_in(frame, held)).modules
        if reference.value is value
    )
    return next((path for path in paths if path != "self"), None)


def binding_for(context: MismatchContext, value: object) -> tuple[str, Location] | None:
    """The outermost variable that has this value, and the line that assigns it."""
    for frame in context.own_frames:
        for name in (name for name, held in variables_of(frame).items() if held is value):
            bound = binding_of(name, location_of(frame))
            if bound and isinstance(statement_at(bound), ast.Assign):
                return name, bound
    return None


def blame_captured_layer(context: MismatchContext, layer: nn.Module) -> Finding | None:
    """Blame a layer that a module calls through a global or a closure."""
    for frame in context.user_frames:
        variables = frame.f_globals | variables_of(frame)
        for name in names_read_at(here := location_of(frame)):
            if variables.get(name) is layer and _is_captured(context, frame, name):
                return context.error(
                    outer_binding(name, here) or context.live_objects.modules.site_of(layer),
                    rule=Rule.UNREGISTERED_MODULE,
                    message=f"`{name}` is on {context.source}, "
                    "and no move carries it: it belongs to no module",
                    path=name,
                    detail="It is also missed by `parameters()`, `state_dict()` and `eval()`.",
                    help=remedies.register_layer(name),
                )
    return None
