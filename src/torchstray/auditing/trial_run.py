"""An audit with inputs: a move, a call and a backward pass on a simulated device, all undone afterwards."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook

from torchstray.analysis.graph import Graph
from torchstray.analysis.model_index import ModelIndex
from torchstray.analysis.strays import Stray, buffers_in_a_graph, find_strays, is_stochastic
from torchstray.auditing.forward_checks import Evidence, grade, new_weights, outputs_on_host, wrong_dtypes
from torchstray.auditing.optimizers import held_by, initial_weights, judge_weights
from torchstray.auditing.request import Request
from torchstray.auditing.usage import Usage
from torchstray.compat.frames import current_stack, hide_our_frames
from torchstray.compat.hooks import hooks_registered_anew
from torchstray.compat.storage import disable_torch_function, memory_of, version_of
from torchstray.devices.errors import NotSimulatedError
from torchstray.devices.events import Mismatch, Observer, RefusedCall
from torchstray.devices.simulation import Simulation, active
from torchstray.diagnose.diagnosis import Diagnosis
from torchstray.diagnose.dispatch import Dispatcher
from torchstray.diagnose.findings import NOT_SWITCHED, finding_for, first_line
from torchstray.diagnose.untrained import built_in_forward
from torchstray.diagnose.watches.registrations import Registrations
from torchstray.report.finding import Finding, Severity
from torchstray.report.report import Report
from torchstray.state import tags
from torchstray.state.arguments import Inputs
from torchstray.state.copies import copy_of_iterator, is_built_in_iterator
from torchstray.state.snapshot import gradient_set_aside, preserved
from torchstray.state.walk import Walk


class UnusableModelError(ValueError):
    """The model cannot be called with these inputs, for a reason that is no stray."""


def audit_with_inputs(request: Request) -> tuple[Report, set[str]]:
    """Make two trial runs, with and without a call before the move.

    Such a call fills caches that the move then leaves behind, but it also hides what a first call on the
    device would make in the wrong place. Also gives the paths of the buffers that a call writes to.
    """
    initial = initial_weights(ModelIndex(request.model)) if request.optimizers else frozenset[str]()
    warm, cold = _TrialRun(request, initial), _TrialRun(request, initial)
    with warnings.catch_warnings(action="ignore"), torch.inference_mode(False), torch.enable_grad():
        if not request.is_placed:
            warm.perform(call_first=True)
        cold.perform(call_first=False)
    blamed = {finding.path for finding in cold.findings if finding.severity is Severity.ERROR} - {None}
    added = [finding for finding in warm.findings if finding.path not in blamed]
    summary = f"Trial run: {', '.join(cold.done)}." if cold.done else "The trial run did not start."
    caveats = (*cold.caveats, *warm.caveats, *_advanced_iterators(request))
    return Report((*cold.findings, *added), summary, caveats), cold.written


def _advanced_iterators(request: Request) -> Iterator[str]:
    for reference in Walk(request.model):
        if is_built_in_iterator(reference.value) and copy_of_iterator(reference.value) is None:
            yield f"`{reference.path}` cannot be copied, so it has advanced if `forward` reads it."


class _TrialRun(Observer):
    def __init__(self, request: Request, initial: frozenset[str]) -> None:
        self.findings: list[Finding] = []
        self.caveats: list[str] = []
        self.done: list[str] = []
        self.written: set[str] = set()
        self._request = request
        self._initial = initial
        given = request.inputs or Inputs((), {})
        self._inputs = given.args, given.kwargs
        self._diagnosis = Diagnosis()
        self._diagnosis.moves.names_lines = False
        self._diagnosis.dispatcher.add(Registrations(self._diagnosis.provenance_tracker))
        self._is_judging = False
        outer = active()
        gpus = outer.gpus if outer else request.device.index + 1
        self._simulation = Simulation(request.device.type, gpus=gpus, continue_on_mismatch=True)

    def on_mismatch(self, mismatch: Mismatch) -> None:
        """An input that must stay on the CPU, such as a batch's lengths, was moved by us alone."""
        given = {id(memory_of(reference.value)) for reference in ModelIndex(self._inputs).tensors}
        ours = mismatch.device.type == "cpu" and all(
            id(memory_of(each.tensor)) in given for each in mismatch.misplaced
        )
        if self._is_judging and not ours:
            self._diagnosis.blame.on_mismatch(mismatch)

    def on_refused_call(self, refused: RefusedCall) -> None:
        """The backward pass of a model in eval mode is ours alone."""
        if self._is_judging and (self._request.model.training or not refused.in_backward):
            self._diagnosis.refusal_blame.on_refused_call(refused)

    def perform(self, call_first: bool) -> None:
        request = self._request
        self._diagnosis.refusal_blame.outer_frames = len(current_stack())
        with self._staged():
            if call_first:
                with self._failure_explained("fails on the CPU too"):
                    self._call()
            self._is_judging = True
            try:
                with self._failure_explained(
                    f"fails on simulated {request.device}, for a reason that is no stray"
                ):
                    self._move_and_train()
            except UnusableModelError as error:
                # What was found may well be the cause, and is worth more than the error.
                if not self._diagnosis.findings() and not isinstance(error.__cause__, NotSimulatedError):
                    raise
                self.caveats.append(f"The trial run stopped early. {error}")
            self.findings[:0] = self._diagnosis.findings()
        self.caveats += self._simulation.caveats

    @contextmanager
    def _staged(self) -> Iterator[None]:
        request = self._request
        with ExitStack() as stack:
            stack.enter_context(preserved(request.model, self._inputs, *request.optimizers))
            self._simulation.observers += [Dispatcher(self._diagnosis.provenance_tracker, self)]
            stack.callback(self._simulation.observers.clear)  # A cycle would keep the model alive.
            stack.enter_context(self._simulation)
            stack.enter_context(self._diagnosis.installed())
            self._diagnosis.live_objects.modules.add(request.model, None)
            yield

    @contextmanager
    def _failure_explained(self, problem: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            hide_our_frames(error)
            name, cause = type(self._request.model).__name__, f"{type(error).__name__}: {first_line(error)}"
            if isinstance(error, NotSimulatedError):
                problem = "uses something that cannot be simulated"
            raise UnusableModelError(f"With these inputs, {name} {problem}. {cause}") from error

    def _call(self) -> Any:
        args, kwargs = self._inputs
        return self._request.model(*args, **kwargs)

    def _move_and_train(self) -> None:
        request = self._request
        before = {
            id(memory): memory for memory in (memory_of(h.value) for h in ModelIndex(request.model).tensors)
        }
        # In two calls, since an override of `to` often takes one argument.
        if not request.is_placed:
            request.model.to(request.device)
            self.done.append("move")
        if request.dtype is not None:
            request.model.to(request.dtype)
            self.done.append("cast")
        self._move_inputs()
        with disable_torch_function():
            moved = ModelIndex(request.model)
            strays = [*find_strays(moved), *buffers_in_a_graph(moved)]
        for reference in moved.tensors:
            if tags.tag_of(reference.value) is None:  # A backward pass would take it to be on the device.
                tags.tag(reference.value, tags.CPU)
        versions = {each: version_of(each.value) for each in moved.registered}
        with Usage(strays, request.dtype) as usage, _random_layers() as stochastic:
            outputs = [reference.value for reference in ModelIndex(self._call()).tensors]
        self.done.append("forward")
        self.written = {each.path for each, version in versions.items() if version_of(each.value) != version}
        graph = Graph.behind(outputs)
        with disable_torch_function():
            after = ModelIndex(request.model)
            evidence = Evidence(request, after, before, usage, outputs, graph, held_by(request))
            self.findings += filter(None, (grade(stray, evidence) for stray in strays))
            self.findings += [*new_weights(moved, evidence), *wrong_dtypes(evidence)]
            if not self._diagnosis.finding_set:
                self.findings += outputs_on_host(evidence, self._diagnosis)
            self.findings += judge_weights(request, after, set(map(id, graph.leaves)), self._initial)
        if request.trains:
            self._train(outputs, graph)
        if stochastic.keys() - {id(reference.value) for reference in after.modules if reference.registered}:
            self._evaluate(strays)

    def _evaluate(self, strays: list[Stray]) -> None:
        """Which of the layers that are no children `eval()` really misses."""
        self._is_judging = False
        with _random_layers() as stochastic:
            try:
                self._request.model.eval()
                self._call()
            except Exception as error:  # A model may need other inputs for inference.
                self.caveats.append(
                    f"A call after `eval()` failed, and was judged only that far: {first_line(error)}"
                )
        for stray in strays:
            if stochastic.pop(id(stray.subject.value), None):
                self.findings.append(finding_for(stray, Severity.ERROR, NOT_SWITCHED))
        held = {id(reference.value) for reference in ModelIndex(self._request.model).modules}
        sites = (
            self._diagnosis.live_objects.modules.site_of(each)
            for key, each in stochastic.items()
            if key not in held
        )
        self.findings += map(built_in_forward, filter(None, sites))

    def _move_inputs(self) -> None:
        """In place, which reaches tensors in any container. They are put back with the model."""
        request = self._request
        for tensor in (reference.value for reference in ModelIndex(self._inputs).tensors):
            moved = tensor.detach().to(request.device, request.dtype if tensor.is_floating_point() else None)
            with disable_torch_function():
                tensor.data = moved

    def _train(self, outputs: list[Tensor], graph: Graph) -> None:
        wanted = [output for output in outputs if output.requires_grad and output.layout == torch.strided]
        if not wanted:
            self.caveats.append("No output needs gradients, so there was no backward pass.")
            return
        with ExitStack() as stack:
            for leaf in graph.leaves:
                stack.enter_context(gradient_set_aside(leaf))
                stack.enter_context(hooks_registered_anew(leaf))
            try:
                # Part of the graph can be the user's own, from before the audit.
                torch.autograd.backward(
                    wanted, [torch.ones_like(output) for output in wanted], retain_graph=True
                )
            except RuntimeError as error:
                self.caveats.append(f"The backward pass failed, and was not judged: {first_line(error)}")
                return
            self.done.append("backward")
            for optimizer in self._request.optimizers:
                self._step(optimizer)

    def _step(self, optimizer: torch.optim.Optimizer) -> None:
        try:
            optimizer.step()
            self.done.append(f"{type(optimizer).__name__} step")
        except (RuntimeError, TypeError) as error:
            self.caveats.append(
                f"A step of {type(optimizer).__name__} failed, and was not judged: {first_line(error)}"
            )


@contextmanager
def _random_layers() -> Iterator[dict[int, torch.nn.Module]]:
    """Fills with the layers such as dropout that are called in training mode, by id."""
    called: dict[int, torch.nn.Module] = {}

    def note(module: torch.nn.Module, _args: object) -> None:
        if module.training and is_stochastic(module):
            called[id(module)] = module

    with register_module_forward_pre_hook(note):
        yield called
