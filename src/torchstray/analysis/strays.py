"""Sorting what a model holds, and has not registered, into kinds of fault."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor, nn

from torchstray.analysis.graph import Graph
from torchstray.analysis.history import history_of
from torchstray.analysis.model_index import ModelIndex
from torchstray.analysis.origins import Origin
from torchstray.analysis.source import reads_attribute
from torchstray.compat.storage import disable_torch_function, memory_of
from torchstray.rules import Rule
from torchstray.rules.names import UPLOADS, is_stochastic_layer
from torchstray.state.reference import Reference, ReferenceKind, subject_of

# A parameter that was cast or scaled is a few nodes from its leaf. A stored activation is far more.
_LONGEST_DEMOTION = 32


@dataclass(frozen=True, eq=False)
class Stray:
    """One tensor, distribution or layer that a model holds and has not registered."""

    rule: Rule
    subject: Reference
    references: tuple[Reference, ...]
    """Its tensors."""
    origin: Origin
    trainable: tuple[Tensor, ...] = ()
    """The leaves in or behind it that need gradients, and that `parameters()` does not give."""
    aliased_path: str | None = None
    """The registered tensor with which it shares memory, or did until a move."""
    derived_from: str | None = None
    """The parameter from which it was computed once."""

    @property
    def tensors(self) -> list[Tensor]:
        return [reference.value for reference in self.references]

    @property
    def is_an_input(self) -> bool:
        """Whether it needs gradients to be differentiated by, and not to be trained."""
        return any(history_of(tensor).is_differentiated for tensor in self.tensors)


def find_strays(model: ModelIndex) -> list[Stray]:
    """All that the model holds and has not registered, on whatever device."""
    groups: dict[Reference, list[Reference]] = {}
    for reference in model.tensors:
        if not reference.registered:
            groups.setdefault(subject_of(reference), []).append(reference)
    for reference in unregistered_dropout(model):
        groups.setdefault(subject_of(reference), [])
    return [classify(model, subject, references) for subject, references in groups.items()]


def buffers_in_a_graph(model: ModelIndex) -> Iterator[Stray]:
    """The buffers that need gradients: no optimizer trains them, and they follow no weight."""
    with disable_torch_function():
        buffers = [h for h in model.registered if h.slot is ReferenceKind.BUFFER and h.value.requires_grad]
    for reference in buffers:
        stray = classify(model, reference, [reference])
        if stray.aliased_path is None and (stray.trainable or stray.derived_from):
            yield stray


def stray_around(model: ModelIndex, reference: Reference) -> Stray:
    """The stray that one unregistered tensor is a part of."""
    subject = subject_of(reference)
    if subject is reference:
        return classify(model, subject, [reference])
    parts = [other for other in model.tensors if not other.registered and subject_of(other) is subject]
    return classify(model, subject, parts)


def kind_of(subject: Reference) -> tuple[object, ...]:
    """What the items of one container, or one attribute in every instance of a class, have in common."""
    name = (
        subject.key
        if subject.slot in (ReferenceKind.ATTRIBUTE, ReferenceKind.MEMBER, ReferenceKind.FIELD)
        else None
    )
    return type(subject.owner), subject.attribute.key, name


def unregistered_dropout(model: ModelIndex) -> Iterator[Reference]:
    """Layers that have no tensor to leave behind, and that `eval()` should reach."""
    hidden = [reference for reference in model.modules if not reference.registered]
    registered = (
        {id(reference.value) for reference in model.modules if reference.registered} if hidden else ()
    )
    for reference in hidden:
        if id(reference.value) not in registered and is_stochastic(reference.value):
            yield reference


def is_stochastic(module: nn.Module) -> bool:
    """Whether it is random in training, and not after `eval()`."""
    return is_stochastic_layer(type(module).__name__) and vars(module).get("p") != 0


def classify(model: ModelIndex, subject: Reference, references: list[Reference]) -> Stray:
    tensors = [reference.value for reference in references]
    origin = model.origins.of(subject, next(iter(tensors), None))
    is_module = isinstance(subject.value, nn.Module)
    was_computed = not is_module and (origin.is_updated or any(map(_made_by_a_call, tensors)))
    leaves = _leaves(tensors, was_computed)
    registered = [source for leaf in leaves if (source := _as_parameter(model, leaf))]
    aliased_path = next(filter(None, (_aliased_path(model, reference) for reference in references)), None)
    derived = [source for source in registered if not any(source.value is tensor for tensor in tensors)]
    trainable = tuple(leaf for leaf in leaves if id(leaf) not in model.trained)
    if derived and not is_module:
        trainable = ()
    rule = _rule(model, subject, origin, trainable, aliased_path, bool(derived))
    return Stray(
        rule,
        subject,
        tuple(references),
        origin,
        trainable,
        aliased_path,
        derived[0].path if derived else None,
    )


def _made_by_a_call(tensor: Tensor) -> bool:
    return any(creation.phase.is_computing for creation in history_of(tensor).creations)


def _leaves(tensors: list[Tensor], was_computed: bool) -> list[Tensor]:
    """The trainable leaves behind these tensors. A stored activation or input has none."""
    wanted = [tensor for tensor in tensors if not was_computed or isinstance(tensor, nn.Parameter)]
    with disable_torch_function():
        wanted = [tensor for tensor in wanted if tensor.requires_grad]
    return [leaf for tensor in wanted for leaf in Graph.behind([tensor], _LONGEST_DEMOTION).leaves]


def _as_parameter(model: ModelIndex, leaf: Tensor) -> Reference | None:
    if id(leaf) not in model.trained:
        return None
    return next(
        (reference for reference in model.references_to(memory_of(leaf)) if reference.value is leaf), None
    )


def _aliased_path(model: ModelIndex, reference: Reference) -> str | None:
    aliased_path = model.registered_alias_of(reference.value)
    return (
        aliased_path.path
        if aliased_path and aliased_path is not reference
        else history_of(reference.value).alias_of
    )


def _rule(
    model: ModelIndex,
    subject: Reference,
    origin: Origin,
    trainable: tuple[Tensor, ...],
    aliased_path: str | None,
    derived: bool,
) -> Rule:
    if not isinstance(subject.value, Tensor):
        return rule_for_holder(subject.value)
    if aliased_path is not None:
        return Rule.STALE_ALIAS
    if trainable:
        is_as_written = trainable[0] is subject.value or subject.slot is ReferenceKind.BUFFER
        return Rule.UNREGISTERED_PARAMETER if is_as_written else Rule.DEMOTED_PARAMETER
    if _is_moved_by_override(model, subject):
        return Rule.BYPASSED_TO
    if derived or origin.is_cache or any(step.slot is ReferenceKind.MEMO for step in subject.lineage()):
        return Rule.STALE_CACHE
    return Rule.UNREGISTERED_TENSOR


def rule_for_holder(subject: object) -> Rule:
    """The rule for a stray that is a layer or a distribution."""
    return Rule.UNREGISTERED_MODULE if isinstance(subject, nn.Module) else Rule.UNREGISTERED_DISTRIBUTION


def _is_moved_by_override(model: ModelIndex, subject: Reference) -> bool:
    """Whether the owner's own `to` or `cuda` would have moved it, had the move gone through there."""
    methods = model.origins.source_of(subject.owner).methods
    name = str(subject.attribute.key)
    return any(reads_attribute(methods[method][1], name) for method in UPLOADS if method in methods)
