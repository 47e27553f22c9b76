"""From a tensor on the wrong device to the line that has to change."""

import ast
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from types import FrameType

from torch import Tensor
from torch.optim import Optimizer

from torchstray.analysis.history import Verdict, history_of
from torchstray.analysis.scopes import Scope, is_a
from torchstray.analysis.source import is_probe, own_nodes, statement_at
from torchstray.analysis.stack import frames, is_installed, location_of, receivers, user_frame
from torchstray.compat.frames import is_internal
from torchstray.compat.modules import CALL_CODE
from torchstray.compat.storage import memory_of
from torchstray.devices.events import Mismatch, Observer, Operand, TraceMismatch
from torchstray.diagnose.blame.attributes import blame_unowned
from torchstray.diagnose.blame.calls import blame_creations
from torchstray.diagnose.blame.collectives import blame_host_tensor, blame_shared_gpu
from torchstray.diagnose.blame.context import Memory, MismatchContext, history_for
from torchstray.diagnose.blame.dropped import blame_dropped_move
from torchstray.diagnose.blame.generators import blame_generator
from torchstray.diagnose.blame.gpus import blame_wrong_gpu
from torchstray.diagnose.blame.held import blame_left_on_device, blame_models, blame_optimizers
from torchstray.diagnose.blame.host import blame_missing_download
from torchstray.diagnose.blame.inputs import blame_last_resort
from torchstray.diagnose.blame.settings import blame_missing_argument, blame_saved_gpu, with_setting
from torchstray.diagnose.blame.traces import blame_trace
from torchstray.diagnose.blame.variables import blame_variables
from torchstray.diagnose.containment import contained
from torchstray.diagnose.findings import FindingSet
from torchstray.diagnose.watches.live_objects import LiveObjects, tensors_in
from torchstray.diagnose.watches.moves import MoveWatch
from torchstray.report.finding import Finding, Location
from torchstray.report.text import describe
from torchstray.rules import Rule
from torchstray.state.tags import site_of

_EXPLAINERS = (
    blame_left_on_device,
    blame_shared_gpu,
    blame_dropped_move,
    blame_optimizers,
    blame_models,
    blame_host_tensor,
    blame_saved_gpu,
    blame_wrong_gpu,
    blame_missing_argument,
    blame_creations,
    blame_variables,
    blame_unowned,
)
"""In order. Each takes from the context the candidates that it explains."""

_MOST_REMEMBERED = 4096


class Blame(Observer):
    """Records the cause of each mismatch, and adds it to the device's error as a note."""

    def __init__(self, live_objects: LiveObjects, moves: MoveWatch, finding_set: FindingSet) -> None:
        self._live_objects = live_objects
        self._moves = moves
        self._finding_set = finding_set
        self._known: OrderedDict[Hashable, tuple[Verdict, str]] = OrderedDict()
        self._simulation = object()
        self._failing_lines: set[Location | None] = set()

    def on_mismatch(self, mismatch: Mismatch) -> None:
        stack = list(frames())
        position = tuple((frame.f_code, frame.f_lasti) for frame in stack)
        key = position, tuple(map(_signature, mismatch.misplaced))
        probing = _is_probing(stack, mismatch.error)
        context = MismatchContext(mismatch, stack, self._live_objects, self._moves)
        if (known := self._known.get(key)) is None:
            findings = tuple(FindingSet([*self._reported_causes(context), *explain(context)]))
            known = Verdict(findings, self._simulation), "\n\n".join(map(describe, findings))
            self._known[key] = known
            if len(self._known) > _MOST_REMEMBERED:
                self._known.popitem(last=False)
            if not probing:
                self._failing_lines.add(context.used_at)
                self._finding_set.extend(findings)
        verdict, note = known
        if note:
            mismatch.error.add_note(f"torchstray: {note}")
        if probing:
            raise mismatch.error
        # Mark the tensors, so that later mismatches share this cause. Not if the call wants the CPU, since
        # each such call needs a `.cpu()` of its own. Pinning is an exception: it goes on with a CPU copy.
        if note and (not context.wants_host or mismatch.operation == "pin_memory"):
            for memory in (
                *context.explained,
                *(memory_of(each.tensor) for each in context.mismatch.misplaced),
            ):
                history_for(memory).blame = verdict

    def _reported_causes(self, context: MismatchContext) -> Iterator[Finding]:
        """The findings of earlier mismatches that explain this one too. What they explain is closed.

        A mismatch in an optimizer, or on a line that reads `x.grad`, follows from an earlier one of a weight.
        """
        weights = [t for each in receivers(context.stack, Optimizer) for t in tensors_in(each)]
        weights += _owners_of_gradients(context)
        for memory in () if context.wants_host else context.candidates():
            if findings := self._findings_of(memory):
                context.close(memory)
                context.is_excused = True
                yield from findings
        # A library's own copy of what this line was already blamed for needs no finding of last resort.
        sites = (site_of(each.tensor) for each in context.mismatch.misplaced)
        if context.used_at in self._failing_lines and all(site and is_installed(site.file) for site in sites):
            context.is_excused = True
        verdicts = (self._findings_of(memory_of(weight)) for weight in weights)
        if cause := next((f for each in verdicts for f in each if f.rule is Rule.DEVICE_MISMATCH), None):
            context.close_all()
            context.is_excused = True
            yield cause

    def _findings_of(self, memory: Memory) -> tuple[Finding, ...]:
        verdict = history_for(memory).blame
        return verdict.findings if verdict and verdict.simulation is self._simulation else ()


def explain(context: MismatchContext) -> list[Finding]:
    """The findings for the causes of one mismatch."""
    if isinstance(context.mismatch, TraceMismatch):
        return [blame_trace(context, context.mismatch)]
    if context.wants_host:
        return [*blame_dropped_move(context)] or [blame_missing_download(context)]
    if not context.mismatch.misplaced and "generator" in str(context.mismatch.error):
        return [blame_generator(context)]
    findings: list[Finding] = []
    for explainer in _EXPLAINERS:
        with contained("tracing a mismatch to its cause"):
            findings += explainer(context) if context.is_open else ()
    if not findings and not context.is_excused:
        findings = [blame_last_resort(context)]
    return [with_setting(context, finding) for finding in findings]


def _owners_of_gradients(context: MismatchContext) -> list[Tensor]:
    """Each `x` whose `x.grad` the failing line reads, where the misplaced tensor has no other history."""
    frame, statement = user_frame(context.stack), statement_at(context.used_at)
    if frame is None or statement is None or context.creations:
        return []
    owners = (n.value for n in own_nodes(statement) if isinstance(n, ast.Attribute) and n.attr == "grad")
    return [value for node in owners if is_a(value := Scope.of(frame).value(node), Tensor)]


def _is_probing(stack: list[FrameType], error: Exception) -> bool:
    """Whether the program expects this error. A `try` around a whole layer is for other failures."""
    for frame in stack:
        if frame.f_code is CALL_CODE:
            break
        if not is_internal(frame.f_code.co_filename):
            return is_probe(location_of(frame), type(error).__name__)
    return False


def _signature(operand: Operand) -> Hashable:
    """What repeats of one mismatch have in common, although each has new tensors."""
    history = history_of(operand.tensor)
    if history.creations or history.dropped_move:
        return (
            tuple(creation.site for creation in history.creations),
            history.dropped_move,
            site_of(operand.tensor),
        )
    # It is older than the simulation, or was computed from what is.
    return site_of(operand.tensor), id([memory_of(operand.tensor), *history.live_sources][-1])
