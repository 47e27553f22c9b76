"""Will it fit? Turns the tracked memory of each GPU into a verdict, and into findings."""

from collections.abc import Iterator

import torch
from torch.optim import Optimizer

from torchstray.analysis.stack import frames, user_location
from torchstray.compat.patching import patched
from torchstray.compat.storage import disable_torch_function
from torchstray.devices.cuda.memory.gpu import GpuMemory
from torchstray.devices.cuda.memory.tracking import tracker_of
from torchstray.devices.events import Loop, OutOfMemory
from torchstray.devices.machine import Machine
from torchstray.devices.patches.compilers import was_compile_called
from torchstray.diagnose.dispatch import Watch
from torchstray.diagnose.findings import first_line
from torchstray.diagnose.memory.catching import is_search, would_be_handled
from torchstray.diagnose.memory.leaks import Leaks, leak_finding
from torchstray.diagnose.memory.model_calls import ModelCalls
from torchstray.diagnose.memory.out_of_memory import FailedAllocation, caught_finding, out_of_memory_finding
from torchstray.diagnose.memory.summary import fit_of, summary_of
from torchstray.diagnose.watches.live_objects import LiveObjects, tensors_in
from torchstray.report.finding import Finding, Location
from torchstray.report.memory import DeviceMemory, Fit, MemoryKind

_STEPS_TO_LABEL = 2
"""An optimizer's state is all there after so many steps."""


class MemoryWatch(Watch):
    """Add it to a dispatcher, and `start` it inside a simulation of CUDA before the program begins."""

    def __init__(self, live_objects: LiveObjects) -> None:
        self._live_objects = live_objects
        self._failures: dict[torch.device, FailedAllocation] = {}
        """The first on each GPU that the program does not handle."""
        self._handled: list[FailedAllocation] = []
        self._steps: dict[int, int] = {}
        """By the optimizer's id."""
        self._searches: dict[Location | None, bool] = {}

    def start(self, machine: Machine) -> None:
        self._machine = machine
        self._tracker = tracker_of(machine, from_zero=True)
        for gpu in self._tracker.gpus.values():
            gpu.find_user_line = user_location
        self._calls = ModelCalls(self._tracker)
        self._leaks = Leaks(self._tracker)
        machine.cleanup.enter_context(patched([self._calls.patch()]))

    def on_out_of_memory(self, event: OutOfMemory) -> None:
        failure = FailedAllocation(event.device, first_line(event.error), user_location())
        if would_be_handled(frames()):
            self._handled.append(failure)
            raise event.error
        self._failures.setdefault(event.device, failure)
        self._leaks.note_failure(event.device)

    def on_uncaught(self, error: BaseException) -> None:
        """The program ends with `error`. Its handler may have given up, and passed ours on."""
        if self._handled and isinstance(error.__context__ or error, torch.OutOfMemoryError):
            failure = self._handled.pop()
            self._failures.setdefault(failure.device, failure)

    def on_backward(self, roots: object) -> None:
        self._calls.note_backward()

    def on_iteration(self, loop: Loop) -> None:
        if loop.location not in self._searches:
            self._searches[loop.location] = is_search(loop.location)
        loop.is_search = self._searches[loop.location]
        self._leaks.note_iteration(loop)

    def on_loop_end(self, loop: Loop) -> None:
        self._leaks.note_end(loop)

    def after_step(self, optimizer: Optimizer) -> None:
        steps = self._steps[id(optimizer)] = self._steps.get(id(optimizer), 0) + 1
        if steps <= _STEPS_TO_LABEL:
            self._label(optimizer)
        if steps == max(self._steps.values()) > self._leaks.steps:
            self._leaks.note_step()

    def before_stop(self) -> None:
        """Call it if the run is stopped in the middle of its training."""
        with disable_torch_function():
            self._leaks.note_stop()

    def summaries(self) -> tuple[DeviceMemory, ...]:
        """Of each GPU that was used."""
        return tuple(self._summary(gpu) for gpu in self._used_gpus())

    def findings(self) -> list[Finding]:
        """Ask while the program's models are alive."""
        with disable_torch_function():
            for model in self._live_objects.models():
                tensors = (reference.value for reference in model.tensors)
                self._tracker.label(filter(_is_parameter, tensors), MemoryKind.WEIGHTS)
        findings = [finding for gpu in self._used_gpus() if (finding := self._finding_for(gpu))]
        if self._handled and not findings:
            findings.append(caught_finding(self._handled, bool(self._steps), self._calls.has_finished_one))
        return findings

    def _finding_for(self, gpu: GpuMemory) -> Finding | None:
        failure = self._failures.get(gpu.device)
        if leak := self._leaks.found.get(gpu.device):
            return leak_finding(leak, gpu, failure)
        summary = self._summary(gpu)
        if summary.fit is Fit.FITS or (self._handled and failure is None):
            return None
        return out_of_memory_finding(
            gpu, summary, self._calls.at_peak(gpu), failure, was_compile_called(self._machine)
        )

    def _summary(self, gpu: GpuMemory) -> DeviceMemory:
        if gpu.device in self._leaks.found:
            return summary_of(gpu, Fit.GROWING, 0)
        is_compiled = was_compile_called(self._machine)
        fit = fit_of(gpu, has_failed=gpu.device in self._failures, is_compiled=is_compiled)
        return summary_of(gpu, fit, self._leaks.most_skipped.get(gpu.device, 0))

    def _used_gpus(self) -> Iterator[GpuMemory]:
        return (gpu for gpu in self._tracker.gpus.values() if gpu.history.count or gpu.failures)

    def _label(self, optimizer: Optimizer) -> None:
        weights, states = tensors_in(optimizer), vars(optimizer).get("state", {})
        self._tracker.label(weights, MemoryKind.WEIGHTS)
        self._tracker.label([weight.grad for weight in weights if weight.is_leaf], MemoryKind.GRADIENTS)
        values = (value for state in states.values() if isinstance(state, dict) for value in state.values())
        self._tracker.label(values, MemoryKind.OPTIMIZER)


def _is_parameter(value: object) -> bool:
    return isinstance(value, torch.nn.Parameter)
