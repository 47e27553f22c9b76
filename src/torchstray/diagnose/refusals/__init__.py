"""From a call that the device refuses, with all its operands on it, to the line that has to change."""

from collections.abc import Callable, Hashable
from dataclasses import replace

from torchstray.compat.frames import current_stack
from torchstray.devices.events import Cause, Observer, RefusedCall
from torchstray.diagnose.findings import FindingSet
from torchstray.diagnose.refusals import dtypes, kernels, layouts, mixed_precision, training
from torchstray.diagnose.refusals.context import RefusalContext
from torchstray.report.finding import Finding
from torchstray.report.text import describe

_EXPLAINERS: dict[Cause, Callable[[RefusalContext], Finding]] = {
    Cause.DTYPE: dtypes.blame_dtype,
    Cause.MIXED_DTYPES: dtypes.blame_mixed_dtypes,
    Cause.FLOAT64: dtypes.blame_float64,
    Cause.TYPE_NAME: dtypes.blame_type_name,
    Cause.NO_KERNEL: kernels.blame_missing_kernel,
    Cause.ARGUMENT: kernels.blame_missing_kernel,
    Cause.ATTENTION_KERNEL: kernels.blame_attention_setting,
    Cause.PINNED: kernels.blame_pinning,
    Cause.COLLECTIVE: kernels.blame_collective,
    Cause.UNSAFE_TO_AUTOCAST: mixed_precision.blame_cross_entropy,
    Cause.SCALED_16_BITS: mixed_precision.blame_scaled_weights,
    Cause.OVERFLOW: mixed_precision.blame_overflow,
    Cause.NOT_CONTIGUOUS: layouts.blame_state,
    Cause.VIEW: layouts.blame_view,
    Cause.NONDETERMINISTIC: training.blame_nondeterminism,
    Cause.EVAL_MODE: training.blame_eval_mode,
    Cause.SECOND_DERIVATIVE: training.blame_second_derivative,
}
_MOST_REMEMBERED = 4096


class RefusalBlame(Observer):
    """Records the cause of each refused call, and adds it to the device's error as a note."""

    def __init__(self, finding_set: FindingSet) -> None:
        self.outer_frames = 0
        """How many frames at the base of the stack are not the program's, as those that call `audit`."""
        self._finding_set = finding_set
        self._notes: dict[Hashable, str] = {}
        self._has_float64 = False

    def on_refused_call(self, refused: RefusedCall) -> None:
        inner = slice(-self.outer_frames or None)
        refused = replace(refused, forward=refused.forward and refused.forward[inner])
        context = RefusalContext(refused, current_stack()[inner])
        if context.is_expected:
            raise refused.error
        if refused.cause is Cause.FLOAT64:
            if self._has_float64 and dtypes.copies_a_dtype(context):
                return
            self._has_float64 = True
        key = context.stack, refused.forward, refused.cause
        if key not in self._notes:
            if len(self._notes) > _MOST_REMEMBERED:
                self._notes.clear()
            finding = _EXPLAINERS[refused.cause](context)
            self._finding_set.extend([finding])
            self._notes[key] = describe(finding)
        refused.error.add_note(f"torchstray: {self._notes[key]}")
