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
from torchstray.state.holding import ReferenceKind
from torchstray.state.tags import device_of


def held_by(request: Request) -> set[int]:
    return {id(tensor) for optimizer in request.optimizers for tensor in tensors_in(optimizer)}


def initial_weights(inventory: ModelIndex) -> frozenset[str]:
    """The paths of the weights that look as they did when their layers were built.

    Torch's layers write each weight once. Loading writes it again, or puts one there that was never written.
    """
    weights = [holding for holding in inventory.registered if holding.slot is ReferenceKind.PARAMETER]
    stock = [holding for holding in weights if type(holding.owner).__module__.startswith(f"{nn.__name__}.")]
    fresh = {holding.path for holding in stock if version_of(holding.value) == 1}
    if fresh or not stock:
        fresh |= {holding.path for holding in set(weights) - set(stock) if version_of(holding.value) == 0}
    return frozenset(fresh)


def judge_weights(
    request: Request, inventory: ModelIndex, fed: Collection[int], initial: Collection[str]
) -> Iterator[Finding]:
    """`fed` holds the ids of the tensors that get gradients."""
    held = held_by(request)
    known = {id(holding.value) for holding in inventory.tensors}
    with disable_torch_function():
        discarded = {
            tensor.shape
            for optimizer in request.optimizers
            for tensor in tensors_in(optimizer)
            if id(tensor) not in known and isinstance(tensor, nn.Parameter)
        }
    for unheld in untrained.unoptimized_parts(inventory, fed, held) if request.optimizers else ():
        replacement = history_of(unheld.weights[0].value).replacement
        is_initial = any(weight.path in initial for weight in unheld.weights)
        if replacement and replacement.old in held:
            yield untrained.replaced(unheld, replacement, None)
        elif discarded and (is_initial or unheld.part.parent is None):
            yield untrained.forgotten(unheld, None)
        else:
            yield untrained.untrained(unheld, is_initial and not held.isdisjoint(known), None)


def survey_optimizers(request: Request, inventory: ModelIndex, prediction: Prediction) -> Iterator[Finding]:
    if not request.optimizers:
        return
    held = held_by(request)
    weights = [holding for holding in inventory.registered if id(holding.value) in held]
    if prediction.replaces_parameters and weights:
        unheld = untrained.UnoptimizedPart(inventory, inventory.modules[0], tuple(weights))
        yield untrained.replaced(unheld, Replacement(id(weights[0].value), None, by_move=True), None)
        return
    # Whether they get gradients is not known without a call, so this is no more than a warning.
    trainable = {id(holding.value) for holding in inventory.registered if holding.value.requires_grad}
    for finding in judge_weights(request, inventory, trainable, initial_weights(inventory)):
        message = finding.message.replace("gets gradients", "needs gradients")
        is_sure = finding.rule is Rule.STALE_OPTIMIZER or finding.severity is Severity.NOTE
        yield replace(finding, message=message, severity=finding.severity if is_sure else Severity.WARNING)
    if any(device_of(tensor) != request.device for tensor in _running_state(request)):
        fate = f"would not be on {request.device} with its parameters"
        yield untrained.state_left_behind(
            None, Severity.ERROR if request.is_placed else Severity.WARNING, fate
        )


def _running_state(request: Request) -> Iterator[Tensor]:
    """Step counts are scalars, and belong on the CPU."""
    for optimizer in request.optimizers:
        for holding in ModelIndex([*optimizer.state.values()]).tensors:
            if holding.value.dim():
                yield holding.value
