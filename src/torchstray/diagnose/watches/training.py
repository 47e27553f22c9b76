"""The optimizer watch: what gets gradients, against what the optimizers hold and update."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchstray.analysis.graph import Graph, is_result_of_a_move
from torchstray.analysis.history import Values, history_of
from torchstray.analysis.model_index import ModelIndex
from torchstray.analysis.provenance import ProvenanceTracker
from torchstray.analysis.stack import Phase, user_location
from torchstray.analysis.strays import buffers_in_a_graph, find_strays
from torchstray.diagnose import untrained
from torchstray.diagnose.dispatch import Watch
from torchstray.diagnose.watches.leftovers import left_training, outlived_originals, outlived_source
from torchstray.diagnose.watches.live_objects import LiveObjects, WeakRegistry, tensors_in
from torchstray.diagnose.watches.pending import PendingFindings
from torchstray.report.finding import Finding
from torchstray.state.tags import site_of

_STRIDE = 16
_EARLY_STEPS = 3
"""The models are walked in each of these, to see what they keep from one step to the next."""


def _is_sampled(count: int) -> bool:
    """Reading the graph of every step would slow a small model by a tenth, and steps repeat themselves."""
    return count < _STRIDE or count % _STRIDE == 0


@dataclass
class _Step:
    """The backward passes since the last step. The sets are ids of leaves that no optimizer holds."""

    passes: int = 0
    beside_held: set[int] = field(default_factory=set)
    """From a graph that also feeds an optimizer."""
    apart: set[int] = field(default_factory=set)
    unowned: set[torch.Size] = field(default_factory=set)
    """The shapes of those that belong to no model."""


class TrainingWatch(Watch):
    def __init__(self, live_objects: LiveObjects, provenance_tracker: ProvenanceTracker) -> None:
        self.steps = 0
        self._live_objects = live_objects
        self._provenance_tracker = provenance_tracker
        self._pending = PendingFindings()
        self._step = _Step()
        self._stepped: WeakRegistry[Optimizer] = WeakRegistry()
        self._inspected_moves: int | None = None
        self._judged: set[tuple[int, bool]] = set()
        self._while_idle: dict[int, list[Finding]] = {}
        """By an optimizer's id, the findings that hold only until it steps with a gradient."""

    def on_optimizer_error(self, error: ValueError, group: object) -> None:
        if group is not None:
            for reference in ModelIndex(group).tensors:
                if is_result_of_a_move(reference.value):
                    self._pending.add(untrained.no_leaf(site_of(reference.value), user_location(), error), [])
        elif "empty parameter list" in str(error):
            for finding in untrained.unregistered_weights(
                self._live_objects.models(), user_location(), error
            ):
                self._pending.add(finding, [])

    def on_parameter(self, module: nn.Module, name: str, new: object) -> None:
        """A model has new parts, so the next backward pass is worth reading."""
        self._inspected_moves = None

    on_child = on_parameter

    def review(self, models: list[ModelIndex]) -> None:
        tensors = [reference.value for index in models for reference in index.tensors]
        self._pending.review(tensors, self._live_objects.optimized())
        for model in models:
            for finding in left_training(model):
                self._pending.add(finding, [])

    def findings(self) -> list[Finding]:
        return self._pending.findings()

    def on_backward(self, roots: Sequence[Tensor]) -> None:
        is_early = self.steps < _EARLY_STEPS and not self._step.passes
        changed = is_early or self._inspected_moves != self._provenance_tracker.moves
        sampled = _is_sampled(self.steps) and _is_sampled(self._step.passes)
        self._step.passes += 1
        if changed or sampled:
            self._inspected_moves = self._provenance_tracker.moves
            self._inspect(Graph.behind(roots), changed)

    def _inspect(self, graph: Graph, changed: bool) -> None:
        held = self._live_objects.optimized()
        self._pending.review(graph.leaves, held)
        loose = {id(leaf): leaf for leaf in graph.leaves if id(leaf) not in held}
        if changed:
            self._judged.clear()
            self._judge_copies(graph, held)
        beside_held = len(loose) < len(graph.leaves)
        # An input that needs gradients is new in every step, and is no reason to walk the models again.
        unseen = {(key, beside_held) for key, leaf in loose.items() if _may_be_a_weight(leaf)} - self._judged
        if not changed and not unseen:
            return
        self._judged |= unseen
        (self._step.beside_held if beside_held else self._step.apart).update(loose)
        for index in self._live_objects.models():
            if not _was_built_in_forward(index):
                self._judge_model(index, graph, loose, held)
        self._judge_unowned(loose.values(), beside_held)
        self._step.unowned.update(leaf.shape for leaf in loose.values())

    def _judge_copies(self, graph: Graph, held: Collection[int]) -> None:
        """A model's own parameters are left to `_judge_model`, which knows the copy's name."""
        for original in outlived_originals(graph):
            is_registered = any(model.registered_alias_of(original) for model in self._live_objects.models())
            if id(original) in held and not is_registered:
                self._pending.add(untrained.stale_copy(history_of(original).uploaded_at), [])

    def _judge_model(
        self, model: ModelIndex, graph: Graph, loose: dict[int, Tensor], held: Collection[int]
    ) -> None:
        """Takes out of `loose` what belongs to the model."""
        for stray in (*find_strays(model), *buffers_in_a_graph(model)):
            if with_grad := [loose.pop(id(leaf)) for leaf in stray.trainable if id(leaf) in loose]:
                # With nothing in training, a buffer's gradient is taken for a score, as in pruning.
                if not stray.is_an_input and (held or not stray.subject.registered):
                    self._pending.add(untrained.untrained_stray(stray, held), with_grad)
            elif stray.derived_from and stray.origin.is_from_init and any(map(graph.reaches, stray.tensors)):
                self._pending.add(untrained.outdated(stray), [])
            elif source := outlived_source(model, stray, graph):
                self._pending.add(untrained.outdated(replace(stray, derived_from=source)), [])
        for reference in (*model.tensors, *model.ignored):
            loose.pop(id(reference.value), None)

    def _judge_unowned(self, leaves: Collection[Tensor], beside_held: bool) -> None:
        """Parameters of no model: made for one call, or left in a variable."""
        for leaf in leaves:
            history = history_of(leaf)
            if not isinstance(leaf, nn.Parameter) or history.values is not Values.INITIAL:
                continue
            creation = history.creations[0] if history.creations else None
            if creation and creation.phase in (Phase.CONSTRUCTING_IN_FORWARD, Phase.FORWARD):
                self._pending.add(untrained.built_in_forward(creation.site), [])
            elif creation and beside_held:
                self._pending.add(untrained.free_parameter(creation.site), [leaf])

    def before_step(self, optimizer: Optimizer) -> None:
        self.steps += 1
        finished, self._step = self._step, _Step()
        if id(optimizer) in self._while_idle:
            self._review_idle(optimizer)
        if finished.beside_held or finished.apart:
            self._judge_step(optimizer, finished)
        if optimizer not in self._stepped:
            self._stepped.add(optimizer, None)
            for tensor in tensors_in(optimizer):
                history_of(tensor).values = Values.LOADED

    def _review_idle(self, optimizer: Optimizer) -> None:
        if optimizer not in self._stepped:  # It has the id of a freed optimizer, whose findings stand.
            del self._while_idle[id(optimizer)]
        elif any(tensor.grad is not None for tensor in tensors_in(optimizer)):
            for finding in self._while_idle.pop(id(optimizer)):
                self._pending.withdraw(finding)

    def _judge_step(self, optimizer: Optimizer, finished: _Step) -> None:
        held, models = self._live_objects.optimized(), self._live_objects.models()
        without_grad = {
            id(t): each for each in self._live_objects.optimizers for t in tensors_in(each) if t.grad is None
        }
        is_idle = not finished.beside_held and all(
            id(tensor) in without_grad for tensor in tensors_in(optimizer)
        )
        trains_a_model = any(id(reference.value) in held for model in models for reference in model.tensors)
        site = self._live_objects.optimizers.site_of(optimizer)
        for tensor in tensors_in(optimizer) if is_idle else ():
            if tensor.shape in finished.unowned and (uploaded_at := history_of(tensor).uploaded_at):
                self._pending.add(untrained.stale_copy(uploaded_at), [tensor])
        for index in (model for model in models if not _was_built_in_forward(model)):
            for part in untrained.unoptimized_parts(index, finished.beside_held | finished.apart, held):
                unoptimized = replace(part, built_at=self._live_objects.modules.site_of(index.root))
                weights = [reference.value for reference in unoptimized.weights]
                histories = [history_of(weight) for weight in weights]
                replacements = [history.replacement for history in histories if history.replacement]
                if stale := next((each for each in replacements if each.old in without_grad), None):
                    finding = untrained.replaced(
                        unoptimized, stale, self._live_objects.optimizers.site_of(without_grad[stale.old])
                    )
                elif is_idle:
                    finding = untrained.forgotten(unoptimized, site)
                    self._while_idle.setdefault(id(optimizer), []).append(finding)
                elif id(weights[0]) in finished.beside_held:
                    # A whole model that is a copy is a target network. A part that is one is a cloned layer.
                    random = (
                        {Values.INITIAL, Values.COPIED} if _is_cloned_layer(unoptimized) else {Values.INITIAL}
                    )
                    is_initial = trains_a_model and any(history.values in random for history in histories)
                    finding = untrained.untrained(unoptimized, is_initial, site)
                else:
                    continue
                self._pending.add(finding, weights)


def _may_be_a_weight(leaf: Tensor) -> bool:
    return isinstance(leaf, nn.Parameter) or any(
        creation.phase is Phase.CONSTRUCTING for creation in history_of(leaf).creations
    )


def _is_cloned_layer(unoptimized: untrained.UnoptimizedPart) -> bool:
    return unoptimized.part.parent is not None and isinstance(
        unoptimized.part.parent.value, nn.ModuleList | nn.Sequential
    )


def _was_built_in_forward(index: ModelIndex) -> bool:
    phases = {each.phase for reference in index.tensors for each in history_of(reference.value).creations}
    return phases == {Phase.CONSTRUCTING_IN_FORWARD}
