"""New threads join the simulation, and warnings point where they would without it."""

import sys
import warnings
from collections.abc import Iterator
from types import FrameType

from torchstray.compat import internals
from torchstray.compat.frames import is_ours
from torchstray.compat.function_modes import switched_on
from torchstray.compat.patching import Patch
from torchstray.devices.backend import Function
from torchstray.devices.machine import Machine
from torchstray.devices.mode import MODE
from torchstray.devices.replacing import around_internal


def patches() -> Iterator[Patch]:
    yield around_internal(internals.THREAD_BOOTSTRAP, _run_thread)
    yield around_internal(internals.SHOW_WARNING, _show_warning)


def _run_thread(machine: Machine, original: Function, thread: object) -> None:
    with switched_on(MODE), machine.hooks.watching_thread():
        original(thread)


def _show_warning(machine: Machine, original: Function, warning: warnings.WarningMessage) -> None:
    blamed = _frame_of(warning) if is_ours(warning.filename) else None
    caller = _caller_of_torch(blamed)
    if blamed is None or caller is None:
        original(warning)
        return
    # Python shows a warning once for each line, and this line of ours stands for many of the program's.
    blamed.f_globals.get("__warningregistry__", {}).clear()
    warnings.warn_explicit(
        warning.message,
        warning.category,
        caller.f_code.co_filename,
        caller.f_lineno,
        caller.f_globals.get("__name__"),
        caller.f_globals.setdefault("__warningregistry__", {}),
    )


def _frame_of(warning: warnings.WarningMessage) -> FrameType | None:
    line = warning.filename, warning.lineno
    frame: FrameType | None = sys._getframe()
    while frame is not None and (frame.f_code.co_filename, frame.f_lineno) != line:
        frame = frame.f_back
    return frame


def _caller_of_torch(frame: FrameType | None) -> FrameType | None:
    while frame is not None:
        if frame.f_code.co_name.endswith("handle_torch_function") and frame.f_back is not None:
            # A function that is written in Python is on the stack twice, and this was called by the first.
            frame = frame.f_back
        elif not is_ours(frame.f_code.co_filename):
            return frame
        frame = frame.f_back
    return None
