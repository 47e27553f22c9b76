"""Blaming what a model or an optimizer holds."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile

from torch.optim import Optimizer

from torchstray.analysis.classes import source_of
from torchstray.analysis.history import Creation, history_of
from torchstray.analysis.model_index import ModelIndex
from torchstray.analysis.stack import Phase, receivers, variables_of
from torchstray.analysis.strays import classify, find_strays, kind_of, stray_around
from torchstray.compat.modules import CALL_CODE
from torchstray.compat.storage import memory_of
from torchstray.diagnose.blame.calls import made_by_a_call
from torchstray.diagnose.blame.context import Memory, MismatchContext, history_for
from torchstray.diagnose.blame.registered import blame_registered
from torchstray.diagnose.findings import finding_for
from torchstray.diagnose.meta import leftover
from torchstray.diagnose.untrained import built_in_forward, state_left_behind
from torchstray.diagnose.watches.live_objects import tensors_in
from torchstray.report.finding import Finding, Severity
from torchstray.rules import Rule
from torchstray.state.reference import Reference, ReferenceKind, subject_of
from torchstray.state.tags import device_of, site_of


def blame_optimizers(context: MismatchContext) -> Iterator[Finding]:
    for optimizer in receivers(context.stack, Optimizer):
        state, move = ModelIndex(vars(optimizer).get("state")), context.moves.last
        site = move.site if move else context.live_objects.optimizers.site_of(optimizer)
        # After `model.cpu()`, it is the state on the device that is out of place.
        has_left = context.target not in map(device_of, tensors_in(optimizer))
        old, new = (context.target, context.source) if has_left else (context.source, context.target)
        for memory in context.candidates():
            if not state.references_to(memory) and not (has_left and state.tensors):
                continue
            context.close(memory)
            creations = [
                each for each in history_for(memory).creations if not move or each.moves >= move.number
            ]
            if creations and move and not has_left:
                yield _made_for_state(context, creations[0])
            else:
                message_tail = f"stayed on {old} when its parameters moved to {new}"
                yield state_left_behind(
                    site or context.used_at, Severity.ERROR, message_tail, **context.evidence
                )


def _made_for_state(context: MismatchContext, creation: Creation) -> Finding:
    return context.error(
        creation.site,
        rule=Rule.STALE_OPTIMIZER,
        message=f"the optimizer's state is made on {context.source}, "
        f"and its parameters are on {context.target}",
        help="state = state.to(parameter.device)  # or make it with torch.zeros_like(parameter)",
    )


def blame_models(context: MismatchContext) -> Iterator[Finding]:
    for model in context.models():
        for memory in context.candidates():
            references = [
                reference
                for reference in model.references_to(memory)
                if not _is_passing_through(context, model, reference)
            ]
            if references:
                context.close(memory)
                yield _blame_reference(context, model, references[0])
            elif model.ignores(memory):
                context.close(memory)
                context.is_excused = True
        if next(context.candidates(), None) is None:
            return


def blame_left_on_device(context: MismatchContext) -> list[Finding]:
    """Blame the strays that stayed on the device when their model moved back to the CPU."""
    model = next(context.models(), None) if context.running_modules and context.source.type == "cpu" else None
    if model is None or context.moves.last_of(model.root) is None:
        return []
    inputs = _inputs(context)
    if any(device_of(reference.value) == context.target for reference in (*model.registered, *inputs)):
        return []
    left = [stray for stray in find_strays(model) if context.target in map(device_of, stray.tensors)]
    read = {name for frame in context.user_frames for name in frame.f_code.co_names}
    message_tail = f"stayed on {context.target} when {model.name} moved to cpu"
    if left:
        context.close_all()
    return [
        finding_for(stray, Severity.ERROR, message_tail, **context.evidence)
        for stray in [stray for stray in left if stray.subject.attribute.key in read] or left[:1]
    ]


def _inputs(context: MismatchContext) -> list[Reference]:
    """The tensors that the outermost running module was called with."""
    call = next((frame for frame in reversed(context.stack) if frame.f_code is CALL_CODE), None)
    variables = variables_of(call) if call else {}
    return ModelIndex([variables.get("args"), variables.get("kwargs")]).tensors


def _is_passing_through(context: MismatchContext, model: ModelIndex, reference: Reference) -> bool:
    """Whether it is an input that `forward` also keeps, and so still the caller's to move."""
    creations = history_of(reference.value).creations
    came_from_outside = bool(creations) and all(creation.phase is Phase.OUTSIDE for creation in creations)
    if not came_from_outside or reference.registered or not model.origins.of(reference).is_cache:
        return False
    # If this call's inputs are all on the device, it is from an earlier call.
    inputs = _inputs(context)
    return not inputs or any(device_of(each.value) == context.source for each in inputs)


def _blame_reference(context: MismatchContext, model: ModelIndex, reference: Reference) -> Finding:
    if context.source.type == "meta":
        return leftover(model, reference, "is still on meta, and has no values", **context.evidence)
    if owner := _unmoved_owner(context, reference):
        return _blame_owner(context, model, owner, reference)
    move = context.moves.last_of(model.root)
    creations = history_of(reference.value).creations
    since_move = [
        creation
        for creation in creations
        if creation.phase.is_computing and (not move or creation.moves >= move.number)
    ]
    if since_move and since_move[0].phase is Phase.CONSTRUCTING_IN_FORWARD:
        layer = reference.parent and reference.parent.path
        return built_in_forward(since_move[0].site, path=layer or None, **context.evidence)
    if reference.registered and not since_move:
        return blame_registered(context, model, reference)
    if (
        since_move
        and (reference.registered or reference.slot is not ReferenceKind.MEMO)
        and len(since_move) == len(creations)
    ):
        return replace(made_by_a_call(context, since_move[0]), path=reference.path)
    if move:
        message_tail = f"stayed on {context.source} when {model.name} moved to {context.target}"
    else:
        message_tail = f"is on {context.source}, but meets tensors on {context.target}"
    context.explained += _siblings(model, reference)
    return finding_for(stray_around(model, reference), Severity.ERROR, message_tail, **context.evidence)


def _unmoved_owner(context: MismatchContext, reference: Reference) -> Reference | None:
    """The tensor's module, if no move reached it and its own `_apply` would have moved the tensor.

    The metrics of torchmetrics are such modules.
    """
    holder = reference.attribute.parent
    if reference.registered or holder is None or context.source.type != "cpu":
        return None
    if "_apply" not in source_of(type(holder.value)).methods:
        return None
    reaching = takewhile(lambda step: step.slot is ReferenceKind.CHILD, holder.lineage())
    modules = [holder.value, *(step.parent.value for step in reaching if step.parent)]
    return None if any(map(context.moves.last_of, modules)) else holder


def _blame_owner(
    context: MismatchContext, model: ModelIndex, owner: Reference, reference: Reference
) -> Finding:
    own = [each for each in model.tensors if owner in each.lineage()]
    context.explained += [memory_of(each.value) for each in own]
    if owner.registered:
        return blame_registered(context, model, reference)
    subject = next(step for step in owner.lineage() if step.slot is not ReferenceKind.CHILD)
    message_tail = f"stayed on {context.source} when {model.name} moved to {context.target}"
    return finding_for(classify(model, subject, own), Severity.ERROR, message_tail, **context.evidence)


def _siblings(model: ModelIndex, reference: Reference) -> list[Memory]:
    """The strays with the same cause, as in every other block: each would cost a walk over the model."""
    cause = kind_of(subject_of(reference)), site_of(reference.value)
    strays = (each for each in model.tensors if not each.registered)
    return [
        memory_of(each.value) for each in strays if (kind_of(subject_of(each)), site_of(each.value)) == cause
    ]
