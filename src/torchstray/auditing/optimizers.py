"""The optimizer watch for an audit, which did not see how the model and its optimizers were made."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from torch import Tensor, nn

from torchstray.analysis.history import Replacement, history_of
from torchstray.analysis.model_index import ModelIndex
from torchstray.auditing.prediction import Prediction
from torchstray.auditing.request import Request
from torchstray.compat.storage import disable_torch_function, version_of
from torchstray.diagnose import untrained
from torchstray.diagnose.watches.live_objects import tensors_in
from torchstray.report.finding import Finding, Severity
from torchstray.rules import Rule
from torchstray.state.reference import ReferenceKind
from torchstray.state.tags import device_of


def held_by(request: Request) -> set[int]:
    return {id(tensor) for optimizer in request.optimizers for tensor in tensors_in(optimizer)}


def initial_weights(index: ModelIndex) -> frozenset[str]:
    """The paths of the weights that look as they did when their layers were built.

    Torch's layers write each weight once. Loading writes it again, or puts one there that was never written.
    """
    weights = [reference for reference in index.registered if reference.slot is ReferenceKind.PARAMETER]
    stock = [
        reference for reference in weights if type(reference.owner).__module__.startswith(f"{nn.__name__}.")
    ]
    fresh = {reference.path for reference in stock if version_of(reference.value) == 1}
    if fresh or not stock:
        fresh |= {
            reference.path for reference in set(weights) - set(stock) if version_of(reference.value) == 0
        }
    return frozenset(fresh)


def judge_weights(
    request: Request, index: ModelIndex, with_grad: Collection[int], initial: Collection[str]
) -> Iterator[Finding]:
    """`with_grad` holds the ids of the tensors that get gradients."""
    held = held_by(request)
    known = {id(reference.value) for reference in index.tensors}
    with disable_torch_function():
        discarded = {
            tensor.shape
            for optimizer in request.optimizers
            for tensor in tensors_in(optimizer)
            if id(tensor) not in known and isinstance(tensor, nn.Parameter)
        }
    for part in untrained.unoptimized_parts(index, with_grad, held) if request.optimizers else ():
        replacement = history_of(part.weights[0].value).replacement
        is_initial = any(weight.path in initial for weight in part.weights)
        if replacement and replacement.old in held:
            yield untrained.replaced(part, replacement, None)
        elif discarded and (is_initial or part.part.parent is None):
            yield untrained.forgotten(part, None)
        else:
            yield untrained.untrained(part, is_initial and not held.isdisjoint(known), None)


def audit_optimizers(request: Request, index: ModelIndex, prediction: Prediction) -> Iterator[Finding]:
    if not request.optimizers:
        return
    held = held_by(request)
    weights = [reference for reference in index.registered if id(reference.value) in held]
    if prediction.replaces_parameters and weights:
        part = untrained.UnoptimizedPart(index, index.modules[0], tuple(weights))
        yield untrained.replaced(part, Replacement(id(weights[0].value), None, by_move=True), None)
        return
    # Whether they get gradients is not known without a call, so this is no more than a warning.
    trainable = {id(reference.value) for reference in index.registered if reference.value.requires_grad}
    for finding in judge_weights(request, index, trainable, initial_weights(index)):
        message = finding.message.replace("gets gradients", "needs gradients")
        is_sure = finding.rule is Rule.STALE_OPTIMIZER or finding.severity is Severity.NOTE
        yield replace(finding, message=message, severity=finding.severity if is_sure else Severity.WARNING)
    if any(device_of(tensor) != request.device for tensor in _running_state(request)):
        tail = f"would not be on {request.device} with its parameters"
        yield untrained.state_left_behind(
            None, Severity.ERROR if request.is_placed else Severity.WARNING, tail
        )


def _running_state(request: Request) -> Iterator[Tensor]:
    """Step counts are scalars, and belong on the CPU."""
    for optimizer in request.optimizers:
        for reference in ModelIndex([*optimizer.state.values()]).tensors:
            if reference.value.dim():
                yield reference.value
