"""From a tensor on the wrong device to the line that has to change."""

from collections import OrderedDict
from collections.abc import Hashable
from types import FrameType

from torchstray.analysis.history import history_of
from torchstray.analysis.source import is_probe
from torchstray.analysis.stack import frames, location_of
from torchstray.compat.frames import is_internal
from torchstray.compat.modules import CALL_CODE
from torchstray.compat.storage import memory_of
from torchstray.devices.events import Mismatch, Observer, Operand
from torchstray.diagnose.blame.calls import blame_creations, blame_generator, blame_outsiders
from torchstray.diagnose.blame.collectives import blame_host_tensor, blame_shared_gpu
from torchstray.diagnose.blame.context import MismatchContext
from torchstray.diagnose.blame.dropped import blame_dropped_move
from torchstray.diagnose.blame.held import blame_left_on_device, blame_models, blame_optimizers
from torchstray.diagnose.blame.variables import blame_last_resort, blame_variables
from torchstray.diagnose.containment import contained
from torchstray.diagnose.findings import FindingSet
from torchstray.diagnose.watches.live_objects import LiveObjects
from torchstray.diagnose.watches.moves import MoveWatch
from torchstray.report.finding import Finding
from torchstray.report.text import describe
from torchstray.rules import Rule
from torchstray.state.tags import site_of

_EXPLAINERS = (
    blame_shared_gpu,
    blame_dropped_move,
    blame_optimizers,
    blame_models,
    blame_host_tensor,
    blame_creations,
    blame_variables,
    blame_outsiders,
)
"""In order. Each takes from the context the candidates that it explains."""

_MOST_REMEMBERED = 4096


class Blame(Observer):
    """Records the cause of each mismatch, and adds it to the device's error as a note."""

    def __init__(self, live_objects: LiveObjects, moves: MoveWatch, finding_set: FindingSet) -> None:
        self._live_objects = live_objects
        self._moves = moves
        self._finding_set = finding_set
        self._known: OrderedDict[Hashable, str] = OrderedDict()

    def on_mismatch(self, mismatch: Mismatch) -> None:
        stack = list(frames())
        position = tuple((frame.f_code, frame.f_lasti) for frame in stack)
        key = position, tuple(map(_signature, mismatch.misplaced))
        probing = _is_probing(stack, mismatch.error)
        if key not in self._known:
            findings = list(
                FindingSet(explain(MismatchContext(mismatch, stack, self._live_objects, self._moves)))
            )
            self._known[key] = "\n\n".join(map(describe, findings))
            if len(self._known) > _MOST_REMEMBERED:
                self._known.popitem(last=False)
            if not probing:
                self._finding_set.extend(findings)
        if note := self._known.get(key):
            mismatch.error.add_note(f"torchstray: {note}")
        if probing:
            raise mismatch.error


def explain(context: MismatchContext) -> list[Finding]:
    if context.wants_host:
        return [*blame_dropped_move(context)] or [_not_downloaded(context)]
    if not context.mismatch.misplaced and "generator" in str(context.mismatch.error):
        return [blame_generator(context)]
    with contained("tracing a mismatch to its cause"):
        if left := blame_left_on_device(context):
            return left
    findings: list[Finding] = []
    for explainer in _EXPLAINERS:
        with contained("tracing a mismatch to its cause"):
            findings += explainer(context) if context.is_open else ()
    return findings if findings or context.is_excused else [blame_last_resort(context)]


def _is_probing(stack: list[FrameType], error: Exception) -> bool:
    """Whether the program expects this error. A `try` around a whole layer is for other failures."""
    for frame in stack:
        if frame.f_code is CALL_CODE:
            break
        if not is_internal(frame.f_code.co_filename):
            return is_probe(location_of(frame), type(error).__name__)
    return False


def _not_downloaded(context: MismatchContext) -> Finding:
    operation = context.mismatch.operation
    return context.error(
        context.used_at,
        rule=Rule.DEVICE_MISMATCH,
        message=f"`{operation}` needs its tensor on the CPU, and gets one on {context.source}",
        help="tensor.detach().cpu().numpy()" if "numpy" in str(context.mismatch.error) else "tensor.cpu()",
    )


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
