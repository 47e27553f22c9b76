"""Blaming what a model or an optimizer holds."""

from collections.abc import Iterator
from dataclasses import replace

from torch import nn
from torch.optim import Optimizer

from torchstray.analysis.history import Creation, history_of
from torchstray.analysis.model_index import ModelIndex
from torchstray.analysis.stack import Phase, receivers, variables_of
from torchstray.analysis.strays import find_strays, stray_around
from torchstray.compat.modules import CALL_CODE
from torchstray.diagnose.blame.calls import made_by_a_call
from torchstray.diagnose.blame.context import MismatchContext, history_for
from torchstray.diagnose.blame.variables import blame_captured_layer, variable_for
from torchstray.diagnose.findings import describe_change, finding_at, finding_for
from torchstray.diagnose.meta import leftover
from torchstray.diagnose.untrained import built_in_forward, state_left_behind
from torchstray.diagnose.watches.live_objects import tensors_in
from torchstray.report.finding import Finding, Severity
from torchstray.rules import Rule, remedies, wording
from torchstray.rules.names import UPLOADS
from torchstray.rules.overrides import source_skips_super
from torchstray.state.reference import Reference, ReferenceKind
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
        detail="",
        help="state = state.to(parameter.device)  # or make it with torch.zeros_like(parameter)",
    )


def blame_models(context: MismatchContext) -> Iterator[Finding]:
    for model in context.models():
        for memory in context.candidates():
            references = [
                reference
                for reference in model.references_to(memory)
                if not _is_passing_through(model, reference)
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
    call = next((frame for frame in reversed(context.stack) if frame.f_code is CALL_CODE), None)
    variables = variables_of(call) if call else {}
    inputs = ModelIndex([variables.get("args"), variables.get("kwargs")]).tensors
    if any(device_of(reference.value) == context.target for reference in (*model.registered, *inputs)):
        return []
    left = [stray for stray in find_strays(model) if context.target in map(device_of, stray.tensors)]
    read = {name for frame in context.user_frames for name in frame.f_code.co_names}
    message_tail = f"stayed on {context.target} when {model.name} moved to cpu"
    return [
        finding_for(stray, Severity.ERROR, message_tail, **context.evidence)
        for stray in [stray for stray in left if stray.subject.attribute.key in read] or left[:1]
    ]


def _is_passing_through(model: ModelIndex, reference: Reference) -> bool:
    """Whether it is an input that `forward` also keeps, and so still the caller's to move."""
    creations = history_of(reference.value).creations
    came_from_outside = bool(creations) and all(creation.phase is Phase.OUTSIDE for creation in creations)
    return came_from_outside and not reference.registered and model.origins.of(reference).is_cache


def _blame_reference(context: MismatchContext, model: ModelIndex, reference: Reference) -> Finding:
    if context.source.type == "meta":
        return leftover(model, reference, "is still on meta, and has no values", **context.evidence)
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
        return _blame_registered(context, model, reference)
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
    return finding_for(stray_around(model, reference), Severity.ERROR, message_tail, **context.evidence)


def _blame_registered(context: MismatchContext, model: ModelIndex, reference: Reference) -> Finding:
    """Blame the move that would have carried it: it is missing, came too early, or was cut short."""
    if bypass := bypassing_override(model, reference, f"stayed on {context.source}", **context.evidence):
        return bypass
    moved = {
        step
        for each in model.registered
        if device_of(each.value) == context.target
        for step in each.lineage()
    }
    part = [step for step in reference.lineage() if step not in moved][-1]
    if part.parent is None and (captured := blame_captured_layer(context, part.value)):
        return captured
    variable = variable_for(context, model.root) or "model"
    move = context.moves.last_of(model.root)
    made_at = context.live_objects.modules.site_of(part.value) if isinstance(part.value, nn.Module) else None
    if part.parent is None:
        name, detail = (
            f"`{variable}` ({model.name})",
            f"It was not moved to {context.target} before this call.",
        )
        remedy = f"{variable}.to(device)"
    else:
        name, remedy = f"`{part.path}`", f"{variable}.to(device)  # after its last change"
        detail = f"The rest of {model.name} is on {context.target}."
        detail += f" This part was set or moved after {describe_change('move', move.site)}." if move else ""
    return finding_at(
        (move.site if move and part.parent is None else None)
        or made_at
        or site_of(reference.value)
        or context.used_at,
        rule=Rule.DEVICE_MISMATCH,
        severity=Severity.ERROR,
        message=f"{name} is on {context.source}, but meets tensors on {context.target}",
        path=part.path or f"{variable}.{model.registered[0].path}",
        detail=detail,
        help=remedy,
        **context.evidence,
    )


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
