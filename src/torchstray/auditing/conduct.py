"""What a rehearsed call itself does wrong, although the device refuses none of it."""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor, nn

from torchstray.analysis.history import Creation, Values, history_of
from torchstray.analysis.model_index import ModelIndex, memory_of
from torchstray.auditing.grading import Evidence
from torchstray.devices.events import Mismatch, Operand
from torchstray.diagnose.blame import explain
from torchstray.diagnose.blame.context import MismatchContext
from torchstray.diagnose.diagnosis import Diagnosis
from torchstray.diagnose.findings import finding_at
from torchstray.diagnose.untrained import built_in_forward
from torchstray.report.finding import Finding, Severity
from torchstray.rules import Rule
from torchstray.state.tags import device_of


def new_weights(before: ModelIndex, evidence: Evidence) -> Iterator[Finding]:
    """The Parameters that the call made: to drop them, to replace the last call's, or to keep them."""
    for leaf in evidence.graph.leaves:
        if not isinstance(leaf, nn.Parameter) or before.references_to(memory_of(leaf)):
            continue
        path = next((holding.path for holding in evidence.model.references_to(memory_of(leaf))), None)
        replacement, birth = history_of(leaf).replacement, _birth_in_call(leaf, evidence)
        if path in before.by_path:
            if replacement and not replacement.by_move:
                yield built_in_forward(replacement.site, path=path)
        elif birth:
            # One that is kept does no harm to a program that calls the model before it builds the optimizer.
            finding = built_in_forward(birth.site, path=path)
            yield replace(finding, severity=Severity.WARNING) if path else finding


def _birth_in_call(weight: Tensor, evidence: Evidence) -> Creation | None:
    history = history_of(weight)
    if history.values is not Values.INITIAL or not history.creations:
        return evidence.usage.birth_of(weight)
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
