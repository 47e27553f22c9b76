"""State that has no values: still on `meta`, or given memory by `to_empty` and never filled."""

from typing import Any

from torchstray.analysis.model_index import ModelIndex
from torchstray.compat.modules import is_persistent
from torchstray.compat.storage import disable_torch_function
from torchstray.diagnose.findings import as_code, finding_at, first_line
from torchstray.report.finding import Finding, Location, Severity
from torchstray.rules import Rule
from torchstray.state.holding import Reference, ReferenceKind


def on_meta(inventory: ModelIndex) -> list[Reference]:
    with disable_torch_function():
        return [holding for holding in inventory.tensors if holding.value.is_meta]


def left_on_meta(inventory: ModelIndex, moved_at: Location | None, error: Exception | None) -> list[Finding]:
    """Why a move of this model fails, if the cause is registered state on `meta`."""
    empty = [holding for holding in on_meta(inventory) if holding.registered]
    evidence: dict[str, Any] = {"used_at": moved_at, "raises": error and first_line(error)}
    if not empty or len(empty) < len(inventory.registered):
        fate = "is still on meta, where it has no values to move"
        return [leftover(inventory, holding, fate, **evidence) for holding in empty]
    return [
        finding_at(
            moved_at,
            rule=Rule.META_LEFTOVER,
            severity=Severity.ERROR,
            message=f"{inventory.name} is still on meta, and has no values to move",
            detail="`load_state_dict` copies nothing into a tensor on meta, unless it is told to assign.",
            help="model.load_state_dict(state, assign=True)  # or to_empty(device=...), and then fill it",
            **evidence,
        )
    ]


def leftover(
    inventory: ModelIndex, holding: Reference, fate: str, severity: Severity = Severity.ERROR, **evidence: Any
) -> Finding:
    owner = holding.owner
    if not holding.registered:
        detail = "It is a plain attribute, so neither `to_empty` nor a checkpoint reaches it."
    elif holding.slot is ReferenceKind.BUFFER and owner is not None and not is_persistent(owner, holding.key):
        detail = (
            "It is a non-persistent buffer, so no checkpoint holds it, and loading one leaves it as it was."
        )
    else:
        detail = "No checkpoint that was loaded had this key, and nothing else gave it values."
    return finding_at(
        inventory.origins.of(holding, holding.value).location or evidence.get("used_at"),
        rule=Rule.META_LEFTOVER,
        severity=severity,
        message=f"`{holding.path}` {fate}",
        path=holding.path,
        detail=detail,
        help=f"{as_code('model', holding.path)} = ...  # compute it again, once the model has left meta",
        **evidence,
    )
