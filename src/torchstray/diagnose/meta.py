"""State that has no values: still on `meta`, or given memory by `to_empty` and never filled."""

from typing import Any

from torchstray.analysis.model_index import ModelIndex
from torchstray.compat.modules import is_persistent
from torchstray.compat.storage import disable_torch_function
from torchstray.diagnose.findings import as_code, finding_at, first_line
from torchstray.report.finding import Finding, Location, Severity
from torchstray.rules import Rule, remedies
from torchstray.state.reference import Reference, ReferenceKind


def on_meta(model: ModelIndex) -> list[Reference]:
    with disable_torch_function():
        return [reference for reference in model.tensors if reference.value.is_meta]


def left_on_meta(model: ModelIndex, moved_at: Location | None, error: Exception | None) -> list[Finding]:
    """Why a move of this model fails, if the cause is registered state on `meta`."""
    empty = [reference for reference in on_meta(model) if reference.registered]
    evidence: dict[str, Any] = {"used_at": moved_at, "raises": error and first_line(error)}
    if not empty or len(empty) < len(model.registered):
        message_tail = "is still on meta, where it has no values to move"
        return [leftover(model, reference, message_tail, **evidence) for reference in empty]
    return [
        finding_at(
            moved_at,
            rule=Rule.META_LEFTOVER,
            severity=Severity.ERROR,
            message=f"{model.name} is still on meta, and has no values to move",
            detail="`load_state_dict` copies nothing into a tensor on meta, unless it is told to assign.",
            help="model.load_state_dict(state, assign=True)  # or to_empty(device=...), and then fill it",
            **evidence,
        )
    ]


def leftover(
    model: ModelIndex,
    reference: Reference,
    message_tail: str,
    severity: Severity = Severity.ERROR,
    **evidence: Any,
) -> Finding:
    owner = reference.owner
    if not reference.registered:
        detail = "It is a plain attribute, so neither `to_empty` nor a checkpoint reaches it."
    elif (
        reference.slot is ReferenceKind.BUFFER
        and owner is not None
        and not is_persistent(owner, reference.key)
    ):
        detail = Rule.META_LEFTOVER.explanation
    else:
        detail = "No checkpoint that was loaded had this key, and nothing else gave it values."
    return finding_at(
        model.origins.of(reference, reference.value).location or evidence.get("used_at"),
        rule=Rule.META_LEFTOVER,
        severity=severity,
        message=f"`{reference.path}` {message_tail}",
        path=reference.path,
        detail=detail,
        help=remedies.compute_again(as_code("model", reference.path)),
        **evidence,
    )
