"""Findings about weights that get gradients and that no optimizer updates."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from torch import Tensor

from torchstray.analysis.history import Replacement, Values, history_of
from torchstray.analysis.model_index import ModelIndex
from torchstray.analysis.source import statement_at
from torchstray.analysis.strays import Stray, buffers_in_a_graph, find_strays
from torchstray.diagnose.findings import (
    as_code,
    describe_change,
    finding_at,
    finding_for,
    first_line,
    format_location,
)
from torchstray.report.finding import Finding, Location, Severity
from torchstray.rules import Rule, remedies, wording
from torchstray.state.reference import Reference, ReferenceKind

NEVER_TRAINED = "gets gradients, but is not in `parameters()`, so it is never trained"
_LEAF_ON_DEVICE = "tensor = tensor.detach().to(device).requires_grad_()"


@dataclass(frozen=True)
class UnoptimizedPart:
    """The largest part of a model of which no optimizer holds any weight, and those that got gradients."""

    model: ModelIndex
    part: Reference
    weights: tuple[Reference, ...]
    built_at: Location | None = None

    @property
    def name(self) -> str:
        if self.part.parent:
            return f"`{self.part.path}`"
        return (
            f"the {self.model.name} from {format_location(self.built_at)}"
            if self.built_at
            else self.model.name
        )


def unoptimized_parts(
    model: ModelIndex, with_grad: Collection[int], held: Collection[int]
) -> Iterator[UnoptimizedPart]:
    """The parts that no optimizer holds. `with_grad` and `held` are ids of tensors."""
    parameters = [reference for reference in model.registered if reference.slot is ReferenceKind.PARAMETER]
    loose = [
        reference
        for reference in parameters
        if id(reference.value) in with_grad and id(reference.value) not in held
    ]
    partly_held = {
        step for reference in parameters if id(reference.value) in held for step in reference.lineage()
    }
    parts: dict[Reference, list[Reference]] = {}
    for reference in loose:
        part = [step for step in reference.lineage() if step not in partly_held][-1]
        parts.setdefault(part, []).append(reference)
    return (UnoptimizedPart(model, part, tuple(weights)) for part, weights in parts.items())


def untrained(unoptimized: UnoptimizedPart, is_initial: bool, optimizer: Location | None) -> Finding:
    """The finding for such a part. It is a note for loaded weights, which fine-tuning leaves alone."""
    target = as_code("model", unoptimized.part.path)
    weights = f"[{target}]" if isinstance(unoptimized.part.value, Tensor) else f"{target}.parameters()"
    freeze = f"{target}.requires_grad_(False)"
    if is_initial:
        detail = "It keeps its random initial values while the rest of the model trains around it."
        remedy = f'optimizer.add_param_group({{"params": {weights}}})  # or, if that is meant: {freeze}'
    else:
        detail = "That may well be meant. If so, freezing it saves the work and the memory of its gradients."
        remedy = freeze
    return finding_at(
        optimizer or unoptimized.model.origins.of(unoptimized.part).location,
        rule=Rule.UNTRAINED_PARAMETER,
        severity=Severity.ERROR if is_initial else Severity.NOTE,
        message=f"{unoptimized.name} gets gradients, but no optimizer holds it",
        path=unoptimized.part.path or None,
        detail=detail,
        help=remedy,
    )


def replaced(unoptimized: UnoptimizedPart, replacement: Replacement, optimizer: Location | None) -> Finding:
    why = wording.MOVE_REPLACES_PARAMETERS if replacement.by_move else Rule.STALE_OPTIMIZER.explanation
    return _stale(
        unoptimized,
        (optimizer if replacement.by_move else None) or replacement.site,
        cause(unoptimized.weights[0], replacement),
        f"{why} The old ones get no gradient, so its steps change nothing there.",
    )


def forgotten(unoptimized: UnoptimizedPart, optimizer: Location | None) -> Finding:
    return _stale(
        unoptimized,
        optimizer,
        f"the optimizer holds only parameters that get no gradient, and none of {unoptimized.name}",
        "It was built for another copy of the model, or for parameters that were replaced since.",
    )


def _stale(unoptimized: UnoptimizedPart, location: Location | None, message: str, detail: str) -> Finding:
    return finding_at(
        location or unoptimized.model.origins.of(unoptimized.weights[0]).location,
        rule=Rule.STALE_OPTIMIZER,
        severity=Severity.ERROR,
        message=message,
        path=unoptimized.weights[0].path,
        detail=detail,
        help=remedies.REBUILD_OPTIMIZER,
    )


def cause(weight: Reference, replacement: Replacement) -> str:
    change = "move" if replacement.by_move else "assignment"
    cause = describe_change(change, replacement.site)
    return f"{cause} replaced `{weight.path}`; the optimizer holds the old one"


def untrained_stray(stray: Stray, held: Collection[int]) -> Finding:
    for reference in stray.references:
        replacement = history_of(reference.value).replacement
        if replacement is not None and replacement.old in held:
            message_tail = f"is never trained: {cause(reference, replacement)}"
            return finding_for(stray, Severity.ERROR, message_tail)
    was_loaded = stray.rule is Rule.UNREGISTERED_MODULE and all(
        history_of(leaf).values is Values.LOADED for leaf in stray.trainable
    )
    return finding_for(stray, Severity.WARNING if was_loaded else Severity.ERROR, NEVER_TRAINED)


def unregistered_weights(
    models: list[ModelIndex], used_at: Location | None, error: Exception
) -> Iterator[Finding]:
    """Why `parameters()` gave an optimizer nothing."""
    message_tail = "is not in `parameters()`, so the optimizer is given nothing to train"
    for model in models:
        if not any(
            reference.value.requires_grad
            for reference in model.registered
            if id(reference.value) in model.trained
        ):
            for stray in (*find_strays(model), *buffers_in_a_graph(model)):
                if stray.trainable:
                    yield finding_for(
                        stray, Severity.ERROR, message_tail, used_at=used_at, raises=first_line(error)
                    )


def outdated(stray: Stray) -> Finding:
    message_tail = f"was computed once from `{stray.derived_from}`, and is used as if it were current"
    return finding_for(stray, Severity.ERROR, message_tail)


def built_in_forward(site: Location | None, **evidence: object) -> Finding:
    return finding_at(
        site,
        rule=Rule.MODULE_IN_FORWARD,
        severity=Severity.ERROR,
        message="a layer or Parameter is built during a call of the model",
        help=remedies.build_in_constructor(statement_at(site)),
        **evidence,
    )


def free_parameter(site: Location | None) -> Finding:
    return finding_at(
        site,
        rule=Rule.UNTRAINED_PARAMETER,
        severity=Severity.ERROR,
        message="a Parameter that belongs to no model gets gradients, but no optimizer holds it",
        detail="It keeps its initial value while the model trains.",
        help='optimizer.add_param_group({"params": [parameter]})',
    )


def stale_copy(site: Location | None) -> Finding:
    return finding_at(
        site,
        rule=Rule.STALE_OPTIMIZER,
        severity=Severity.ERROR,
        message="this copy on the device never changes, because the optimizer holds the original",
        detail="On the CPU `to` returns the same tensor. On a device it returns a copy, once and for all.",
        help=f"{_LEAF_ON_DEVICE}  # before the optimizer is built",
    )


def no_leaf(site: Location | None, used_at: Location | None, error: Exception) -> Finding:
    return finding_at(
        site,
        rule=Rule.DEMOTED_PARAMETER,
        severity=Severity.ERROR,
        message="a tensor that needs gradients is converted, and no optimizer accepts the copy",
        used_at=used_at,
        raises=first_line(error),
        detail="On the CPU `to` returns the same tensor. On a device it returns a copy, which is no leaf.",
        help=_LEAF_ON_DEVICE,
    )


def state_left_behind(
    location: Location | None, severity: Severity, message_tail: str, **evidence: object
) -> Finding:
    return finding_at(
        location,
        rule=Rule.STALE_OPTIMIZER,
        severity=severity,
        message=f"the optimizer's state {message_tail}",
        detail=wording.OPTIMIZER_STATE,
        help=remedies.RELOAD_OPTIMIZER,
        **evidence,
    )
