"""Grading a stray by what a rehearsal did with it. One that met the device's refusal is blamed elsewhere."""

from collections.abc import Collection
from dataclasses import dataclass

from torch import Tensor

from torchstray.analysis.graph import Graph
from torchstray.analysis.model_index import ModelIndex, memory_of
from torchstray.analysis.strays import Stray
from torchstray.auditing.request import Request
from torchstray.auditing.survey import left_behind
from torchstray.auditing.usage import Usage
from torchstray.diagnose import untrained
from torchstray.diagnose.findings import NOT_SAVED, NOT_SWITCHED, finding_for
from torchstray.report.finding import Finding, Severity
from torchstray.state.tags import device_of


@dataclass(frozen=True)
class Evidence:
    request: Request
    model: ModelIndex
    """After the call."""
    unmoved: Collection[int]
    """The ids of the memory that the model had before the move."""
    usage: Usage
    outputs: list[Tensor]
    graph: Graph
    held: Collection[int]
    """The ids of the tensors in the optimizers."""


def grade(stray: Stray, evidence: Evidence) -> Finding | None:
    finding = _harm(stray, evidence) or _risk(stray, evidence)
    if finding and stray.origin.in_library and finding.severity is not Severity.ERROR:
        return None
    return finding


def _harm(stray: Stray, evidence: Evidence) -> Finding | None:
    usage, dtype = evidence.usage, evidence.request.dtype
    fed = [leaf for leaf in stray.trainable if evidence.graph.reaches(leaf) and not stray.is_an_input]
    if any(id(leaf) not in evidence.held for leaf in fed):
        return finding_for(stray, Severity.ERROR, untrained.NEVER_TRAINED)
    # A buffer that is read without its graph is a snapshot.
    is_used = (
        any(map(evidence.graph.reaches, stray.tensors)) if stray.subject.registered else stray in usage.read
    )
    if stray.derived_from and is_used and not stray.aliased_path:
        return untrained.outdated(stray)
    if stray in usage.clashes:
        fate = f"keeps its dtype when {evidence.model.name} is cast to {dtype}"
        return finding_for(stray, Severity.ERROR, fate, **usage.clashes[stray])
    if stray in usage.widened(evidence.outputs):
        return finding_for(
            stray, Severity.ERROR, f"keeps its dtype, and the output gets that instead of {dtype}"
        )
    return finding_for(stray, Severity.WARNING, NOT_SAVED) if fed and not stray.subject.registered else None


def _risk(stray: Stray, evidence: Evidence) -> Finding | None:
    request = evidence.request
    if not stray.references:
        return finding_for(stray, Severity.WARNING, NOT_SWITCHED)
    if stray.origin.is_cache or not _was_left(stray, evidence):
        return None  # A cache that did no harm is refreshed, or keyed by device.
    fate = left_behind(request, evidence.model, stray)
    if all(device_of(tensor) == request.device for tensor in stray.tensors):
        return finding_for(stray, Severity.WARNING, fate)
    if stray not in evidence.usage.read:
        if not any(evidence.model.references_to(memory_of(tensor)) for tensor in stray.tensors):
            return None  # The call put something else in its place, as a hook that keeps an output does.
        return finding_for(stray, Severity.WARNING, f"{fate}; this call did not use it")
    use = (
        "it is copied to the device in every call"
        if stray in evidence.usage.copied
        else "that did no harm in this call"
    )
    return finding_for(stray, Severity.NOTE, f"{fate}; {use}")


def _was_left(stray: Stray, evidence: Evidence) -> bool:
    if evidence.request.is_placed:
        return any(device_of(tensor) != evidence.request.device for tensor in stray.tensors)
    return any(id(memory_of(tensor)) in evidence.unmoved for tensor in stray.tensors)
