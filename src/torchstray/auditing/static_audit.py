"""An audit without inputs: what a move would do, worked out from the model's structure."""

from collections.abc import Iterator
from dataclasses import replace

from torch import nn

from torchstray.analysis.model_index import ModelIndex
from torchstray.analysis.strays import Stray, buffers_in_a_graph, find_strays, kind_of
from torchstray.auditing.optimizers import audit_optimizers, held_by
from torchstray.auditing.outside import left_in_hooks
from torchstray.auditing.prediction import Prediction, predict
from torchstray.auditing.request import Request
from torchstray.compat.storage import disable_torch_function
from torchstray.devices.backend import backend_named
from torchstray.diagnose.blame.registered import bypassing_override
from torchstray.diagnose.findings import NOT_SAVED, NOT_SWITCHED, finding_for
from torchstray.diagnose.meta import leftover, on_meta
from torchstray.diagnose.splits import split_finding
from torchstray.report.finding import Finding, Severity
from torchstray.report.report import Report
from torchstray.report.wording import counted
from torchstray.rules import Rule
from torchstray.state.reference import REGISTERED_SLOTS
from torchstray.state.tags import device_of


def static_audit(request: Request, index: ModelIndex) -> Report:
    prediction = predict(request, index)
    with disable_torch_function():
        findings = [*_partly_on_meta(index), *_splits(request, index, prediction)]
        findings += [*_not_carried(index, prediction), *left_in_hooks(request, index)]
        findings += audit_optimizers(request, index, prediction)
        held = held_by(request)
        unjudged, worded = 0, set()
        for stray in (*find_strays(index), *buffers_in_a_graph(index)):
            grade = _grade(request, index, prediction, stray, held)
            if grade and stray.origin.in_library and grade[0] is not Severity.ERROR:
                unjudged += 1
            elif grade and (cause := (kind_of(stray.subject), stray.origin.location, grade[0])) not in worded:
                worded.add(cause)
                findings.append(finding_for(stray, *grade))
    caveats = list(prediction.caveats)
    if unjudged:
        caveats.append(
            f"Only a trial run with inputs can judge the {counted(unjudged, 'stray')} in installed libraries."
        )
    hint = "" if request.inputs else " With example inputs, a trial run grades each stray."
    return Report(tuple(findings), f"The model was not called.{hint}", tuple(caveats))


def _grade(
    request: Request, index: ModelIndex, prediction: Prediction, stray: Stray, held: set[int]
) -> tuple[Severity, str] | None:
    left = [reference.value for reference in stray.references if not prediction.carries(reference)]
    if stray.subject.registered:
        is_untrained = any(id(leaf) not in held for leaf in stray.trainable)
        return (Severity.ERROR, "is not in `parameters()`, so it is never trained") if is_untrained else None
    if stray.trainable and stray.rule is not Rule.STALE_ALIAS:
        if left or not all(id(leaf) in held for leaf in stray.trainable):
            return Severity.ERROR, "is not in `parameters()`, so it is never trained or saved"
        return Severity.WARNING, NOT_SAVED
    if not stray.references:
        return Severity.WARNING, NOT_SWITCHED
    if not left:
        return _registered_by_hand(request, stray)
    has_weights = stray.rule is Rule.UNREGISTERED_MODULE and any(
        isinstance(each, nn.Parameter) for each in left
    )
    return Severity.ERROR if has_weights else Severity.WARNING, describe_stay(request, index, stray)


def describe_stay(request: Request, index: ModelIndex, stray: Stray) -> str:
    devices = [device_of(tensor) for tensor in stray.tensors]
    place = next((device for device in devices if device != request.device), None)
    if place is None:
        return f"was put on {request.device}, and would stay there when {index.name} moves on"
    if request.is_placed:
        return f"is on {place}, while {index.name} is on {request.device}"
    kept = " and keep its dtype" if request.dtype else ""
    return f"would stay on {place}{kept} when {index.name} moves to {request.device}"


def _registered_by_hand(request: Request, stray: Stray) -> tuple[Severity, str] | None:
    if stray.rule is not Rule.UNREGISTERED_MODULE or stray.aliased_path is None:
        return None
    tail = f"is no child, and its weights are registered by hand as `{stray.aliased_path}`"
    if backend_named(request.device.type).replaces_parameters:
        return Severity.ERROR, f"{tail}; a move to XLA separates the two, so it never trains"
    return Severity.WARNING, f"{tail}; that works on CUDA, but never trains on XLA"


def _splits(request: Request, index: ModelIndex, prediction: Prediction) -> Iterator[Finding]:
    for pair in prediction.splits:
        finding = split_finding(index, pair, f"a move to {request.device}")
        if finding is not None:
            yield (
                finding
                if finding.severity is not Severity.NOTE
                else replace(finding, severity=Severity.WARNING)
            )


def _not_carried(index: ModelIndex, prediction: Prediction) -> Iterator[Finding]:
    left = (reference for reference in index.registered if not prediction.carries(reference))
    return filter(None, (bypassing_override(index, reference, "would be left behind") for reference in left))


def _partly_on_meta(index: ModelIndex) -> Iterator[Finding]:
    """A model that is wholly on meta is waiting for its weights, which is no fault."""
    empty = on_meta(index)
    if sum(reference.registered for reference in empty) < len(index.registered):
        for reference in (each for each in empty if each.registered or each.slot not in REGISTERED_SLOTS):
            yield leftover(index, reference, "is still on meta, and has no values")
