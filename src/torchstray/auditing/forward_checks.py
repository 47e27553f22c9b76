"""What one call of a model shows: how much harm each stray did, and what the call itself did wrong.

A stray that the device refused is blamed elsewhere.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from torch import Tensor, nn

from torchstray.analysis.graph import Graph
from torchstray.analysis.history import Creation, Values, history_of
from torchstray.analysis.model_index import ModelIndex
from torchstray.analysis.strays import Stray
from torchstray.auditing.request import Request
from torchstray.auditing.static_audit import describe_stay
from torchstray.auditing.usage import Usage
from torchstray.compat.scripting import is_scripted
from torchstray.compat.storage import memory_of
from torchstray.devices.events import Mismatch, Operand
from torchstray.diagnose import untrained
from torchstray.diagnose.blame import explain
from torchstray.diagnose.blame.context import MismatchContext
from torchstray.diagnose.diagnosis import Diagnosis
from torchstray.diagnose.findings import NOT_SAVED, NOT_SWITCHED, finding_at, finding_for
from torchstray.diagnose.untrained import built_in_forward
from torchstray.report.finding import Finding, Severity
from torchstray.rules import Rule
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
    with_grad = [leaf for leaf in stray.trainable if evidence.graph.reaches(leaf) and not stray.is_an_input]
    if any(id(leaf) not in evidence.held for leaf in with_grad):
        return finding_for(stray, Severity.ERROR, untrained.NEVER_TRAINED)
    # A buffer that is read without its graph is a snapshot.
    is_used = (
        any(map(evidence.graph.reaches, stray.tensors)) if stray.subject.registered else stray in usage.read
    )
    if stray.derived_from and is_used and not stray.aliased_path:
        return untrained.outdated(stray)
    if stray in usage.clashes:
        tail = f"keeps its dtype when {evidence.model.name} is cast to {dtype}"
        return finding_for(stray, Severity.ERROR, tail, **usage.clashes[stray])
    if stray in usage.widened(evidence.outputs):
        return finding_for(
            stray, Severity.ERROR, f"keeps its dtype, and the output gets that instead of {dtype}"
        )
    return (
        finding_for(stray, Severity.WARNING, NOT_SAVED)
        if with_grad and not stray.subject.registered
        else None
    )


def _risk(stray: Stray, evidence: Evidence) -> Finding | None:
    request = evidence.request
    if not stray.references:
        return finding_for(stray, Severity.WARNING, NOT_SWITCHED)
    if stray.origin.is_cache or not _was_left(stray, evidence):
        return None  # A cache that did no harm is refreshed, or keyed by device.
    tail = describe_stay(request, evidence.model, stray)
    if all(device_of(tensor) == request.device for tensor in stray.tensors):
        return finding_for(stray, Severity.WARNING, tail)
    if is_scripted(stray.subject.owner):
        return finding_for(stray, Severity.WARNING, f"{tail}; TorchScript hides whether the call used it")
    if stray not in evidence.usage.read:
        if not any(evidence.model.references_to(memory_of(tensor)) for tensor in stray.tensors):
            return None  # The call put something else in its place, as a hook that keeps an output does.
        return finding_for(stray, Severity.WARNING, f"{tail}; this call did not use it")
    use = (
        "it is copied to the device in every call"
        if stray in evidence.usage.copied
        else "that did no harm in this call"
    )
    return finding_for(stray, Severity.NOTE, f"{tail}; {use}")


def _was_left(stray: Stray, evidence: Evidence) -> bool:
    if evidence.request.is_placed:
        return any(device_of(tensor) != evidence.request.device for tensor in stray.tensors)
    return any(id(memory_of(tensor)) in evidence.unmoved for tensor in stray.tensors)


def new_weights(before: ModelIndex, evidence: Evidence) -> Iterator[Finding]:
    """The Parameters that the call made: to drop them, to replace the last call's, or to keep them."""
    for leaf in evidence.graph.leaves:
        if not isinstance(leaf, nn.Parameter) or before.references_to(memory_of(leaf)):
            continue
        path = next((reference.path for reference in evidence.model.references_to(memory_of(leaf))), None)
        replacement, creation = history_of(leaf).replacement, _creation_in_call(leaf, evidence)
        if path in before.by_path:
            if replacement and not replacement.by_move:
                yield built_in_forward(replacement.site, path=path)
        elif creation:
            # One that is kept does no harm to a program that calls the model before it builds the optimizer.
            finding = built_in_forward(creation.site, path=path)
            yield replace(finding, severity=Severity.WARNING) if path else finding


def _creation_in_call(weight: Tensor, evidence: Evidence) -> Creation | None:
    history = history_of(weight)
    if history.values is not Values.INITIAL or not history.creations:
        return evidence.usage.creation_of(weight)
    return history.creations[0] if history.creations[0].phase.is_computing else None


def wrong_dtypes(evidence: Evidence) -> Iterator[Finding]:
    for source, proof in evidence.usage.clashes.items():
        if isinstance(source, Creation):
            yield finding_at(
                source.site,
                rule=Rule.DEFAULT_DEVICE_TENSOR,
                severity=Severity.ERROR,
                message=f"`{source.operation}` makes a tensor of another dtype while the model runs in "
                f"{evidence.request.dtype}",
                detail="A cast of the model changes neither the default dtype, nor one that its code names.",
                help="tensor = tensor.to(x)  # the dtype and the device of the input",
                **proof,
            )


def outputs_on_host(evidence: Evidence, diagnosis: Diagnosis) -> Iterator[Finding]:
    """No loss on the device can use them. An output that the model copies to the CPU itself is meant."""
    outputs = [Operand(output, device_of(output)) for output in evidence.outputs]
    if any(output.device.type != "cpu" for output in outputs):
        return
    for output in (output for output in outputs if output.tensor.dim()):
        mismatch = Mismatch(RuntimeError(), "return", (output,), (output,), evidence.request.device)
        for finding in explain(MismatchContext(mismatch, [], diagnosis.live_objects, diagnosis.moves)):
            if finding.rule is not Rule.DEVICE_MISMATCH:
                yield replace(
                    finding,
                    severity=Severity.ERROR if output.tensor.requires_grad else Severity.WARNING,
                    message=f"{finding.message}, so the output is on cpu",
                    used_at=None,
                    raises=None,
                )
