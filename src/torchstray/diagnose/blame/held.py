"""Blaming what a model or an optimizer holds."""

import ast
from collections.abc import Iterator
from dataclasses import replace

from torch import nn
from torch.optim import Optimizer

from torchstray.analysis.history import Creation, history_of
from torchstray.analysis.model_index import ModelIndex
from torchstray.analysis.stack import Phase, receivers, variables_of
from torchstray.analysis.strays import MOVE_METHODS, find_strays, stray_around
from torchstray.compat.modules import CALL_CODE
from torchstray.diagnose.blame.calls import made_by_a_call
from torchstray.diagnose.blame.context import MismatchContext, history_for
from torchstray.diagnose.blame.variables import blame_captured_layer, variable_for
from torchstray.diagnose.findings import describe_change, finding_at, finding_for
from torchstray.diagnose.meta import leftover
from torchstray.diagnose.untrained import built_in_forward, state_left_behind
from torchstray.diagnose.watches.live_objects import tensors_in
from torchstray.report.finding import Finding, Severity
from torchstray.rules import Rule
from torchstray.state.holding import Reference, ReferenceKind
from torchstray.state.tags import device_of, site_of


def blame_optimizers(case: MismatchContext) -> Iterator[Finding]:
    for optimizer in receivers(case.stack, Optimizer):
        state, move = ModelIndex(vars(optimizer).get("state")), case.moves.last
        site = move.site if move else case.live_objects.optimizers.site_of(optimizer)
        # After `model.cpu()`, it is the state on the device that is out of place.
        has_left = case.target not in map(device_of, tensors_in(optimizer))
        old, new = (case.target, case.source) if has_left else (case.source, case.target)
        for memory in case.suspects():
            if not state.holding(memory) and not (has_left and state.tensors):
                continue
            case.close(memory)
            births = [each for each in history_for(memory).births if not move or each.moves >= move.number]
            if births and move and not has_left:
                yield _made_for_state(case, births[0])
            else:
                fate = f"stayed on {old} when its parameters moved to {new}"
                yield state_left_behind(site or case.used_at, Severity.ERROR, fate, **case.evidence)


def _made_for_state(case: MismatchContext, birth: Creation) -> Finding:
    return case.error(
        birth.site,
        rule=Rule.STALE_OPTIMIZER,
        message=f"the optimizer's state is made on {case.source}, and its parameters are on {case.target}",
        help="state = state.to(parameter.device)  # or make it with torch.zeros_like(parameter)",
    )


def blame_models(case: MismatchContext) -> Iterator[Finding]:
    for model in case.models():
        for memory in case.suspects():
            holdings = [
                holding for holding in model.holding(memory) if not _is_passing_through(model, holding)
            ]
            if holdings:
                case.close(memory)
                yield _blame_holding(case, model, holdings[0])
            elif model.ignores(memory):
                case.close(memory)
                case.is_excused = True
        if next(case.suspects(), None) is None:
            return


def blame_left_on_device(case: MismatchContext) -> list[Finding]:
    """After `model.cpu()` the weights and the inputs are right to be there, and a stray is wrong."""
    model = next(case.models(), None) if case.running_modules and case.source.type == "cpu" else None
    if model is None or case.moves.last_of(model.root) is None:
        return []
    call = next((frame for frame in reversed(case.stack) if frame.f_code is CALL_CODE), None)
    variables = variables_of(call) if call else {}
    inputs = ModelIndex([variables.get("args"), variables.get("kwargs")]).tensors
    if any(device_of(holding.value) == case.target for holding in (*model.registered, *inputs)):
        return []
    left = [stray for stray in find_strays(model) if case.target in map(device_of, stray.tensors)]
    read = {name for frame in case.user_frames for name in frame.f_code.co_names}
    fate = f"stayed on {case.target} when {model.name} moved to cpu"
    return [
        finding_for(stray, Severity.ERROR, fate, **case.evidence)
        for stray in [stray for stray in left if stray.subject.attribute.key in read] or left[:1]
    ]


def _is_passing_through(model: ModelIndex, holding: Reference) -> bool:
    """An input that `forward` also keeps in an attribute is still the caller's to move."""
    births = history_of(holding.value).births
    came_from_outside = bool(births) and all(birth.phase is Phase.OUTSIDE for birth in births)
    return came_from_outside and not holding.registered and model.origins.of(holding).is_cache


def _blame_holding(case: MismatchContext, model: ModelIndex, holding: Reference) -> Finding:
    if case.source.type == "meta":
        return leftover(model, holding, "is still on meta, and has no values", **case.evidence)
    move = case.moves.last_of(model.root)
    births = history_of(holding.value).births
    since_move = [
        birth for birth in births if birth.phase.is_computing and (not move or birth.moves >= move.number)
    ]
    if since_move and since_move[0].phase is Phase.CONSTRUCTING_IN_FORWARD:
        layer = holding.parent and holding.parent.path
        return built_in_forward(since_move[0].site, path=layer or None, **case.evidence)
    if holding.registered and not since_move:
        return _blame_registered(case, model, holding)
    if (
        since_move
        and (holding.registered or holding.slot is not ReferenceKind.MEMO)
        and len(since_move) == len(births)
    ):
        return replace(made_by_a_call(case, since_move[0]), path=holding.path)
    if move:
        fate = f"stayed on {case.source} when {model.name} moved to {case.target}"
    else:
        fate = f"is on {case.source}, but meets tensors on {case.target}"
    return finding_for(stray_around(model, holding), Severity.ERROR, fate, **case.evidence)


def _blame_registered(case: MismatchContext, model: ModelIndex, holding: Reference) -> Finding:
    """A move would have carried it, so there was none, or it came too early, or it was cut short."""
    if bypass := bypassing_override(model, holding, f"stayed on {case.source}", **case.evidence):
        return bypass
    moved = {
        step for each in model.registered if device_of(each.value) == case.target for step in each.lineage()
    }
    part = [step for step in holding.lineage() if step not in moved][-1]
    if part.parent is None and (captured := blame_captured_layer(case, part.value)):
        return captured
    variable = variable_for(case, model.root) or "model"
    move = case.moves.last_of(model.root)
    made_at = case.live_objects.modules.site_of(part.value) if isinstance(part.value, nn.Module) else None
    if part.parent is None:
        name, detail = f"`{variable}` ({model.name})", f"It was not moved to {case.target} before this call."
        remedy = f"{variable}.to(device)"
    else:
        name, remedy = f"`{part.path}`", f"{variable}.to(device)  # after its last change"
        detail = f"The rest of {model.name} is on {case.target}."
        detail += f" This part was set or moved after {describe_change('move', move.site)}." if move else ""
    return finding_at(
        (move.site if move and part.parent is None else None)
        or made_at
        or site_of(holding.value)
        or case.used_at,
        rule=Rule.DEVICE_MISMATCH,
        severity=Severity.ERROR,
        message=f"{name} is on {case.source}, but meets tensors on {case.target}",
        path=part.path or f"{variable}.{model.registered[0].path}",
        detail=detail,
        help=remedy,
        **case.evidence,
    )


def bypassing_override(
    model: ModelIndex, holding: Reference, fate: str, **evidence: object
) -> Finding | None:
    """Blame a `to` or `cuda` above a registered tensor that never hands over to `nn.Module`'s."""
    for step in reversed(list(holding.lineage())[1:]):
        methods = model.origins.source_of(step.value).methods
        for name in (name for name in (*MOVE_METHODS, "_apply") if name in methods):
            location, function = methods[name]
            if not any(isinstance(node, ast.Name) and node.id == "super" for node in ast.walk(function)):
                return finding_at(
                    location,
                    rule=Rule.BYPASSED_TO,
                    severity=Severity.ERROR,
                    message=f"`{holding.path}` {fate}, because `{type(step.value).__name__}.{name}` skips it",
                    path=holding.path,
                    detail=f"This override never calls `super().{name}()`, so it moves only what it names.",
                    help=f"def {name}(self, *args, **kwargs):\n    super().{name}(*args, **kwargs)\n    ...",
                    **evidence,
                )
    return None
