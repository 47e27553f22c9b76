"""The ways in which a program can end, each handled as Python handles it."""

import signal
import sys
import threading
from dataclasses import dataclass

from torchstray.analysis.stack import raised_at
from torchstray.compat.frames import hide_our_frames
from torchstray.devices.errors import NotSimulatedError
from torchstray.diagnose.findings import first_line, format_location
from torchstray.running.child_results import ChildResult

_INTERRUPTED = 128 + signal.SIGINT
_UNUSABLE = 2
_STOPPED = "Stopped by --steps, so the rest of the program did not run."


class StepLimitReached(BaseException):
    """Not an `Exception`, so that a training loop's own handlers let it pass."""


@dataclass(frozen=True)
class Ending:
    status: int = 0
    caveat: str | None = None

    def given(self, children: ChildResult) -> "Ending":
        """A launcher ends in the same way whatever ended its ranks."""
        if self.status:
            return Ending(_UNUSABLE) if children.was_not_simulated else self
        return Ending(0, _STOPPED) if children.reached_steps else self


def end_with(error: BaseException) -> Ending:
    """Print what Python prints for an uncaught `error`."""
    if isinstance(error, StepLimitReached):
        return Ending(0, _STOPPED)
    if isinstance(error, KeyboardInterrupt):
        return Ending(_INTERRUPTED, "Interrupted, so the rest of the program did not run.")
    if isinstance(error, SystemExit):
        return _exit(error.code)
    where = raised_at(error)
    _print_traceback(error)
    if isinstance(error, NotSimulatedError):
        cause = "a limit of the simulator, not by a fault of the program"
        return Ending(_UNUSABLE, f"Stopped at {format_location(where)} by {cause}: {first_line(error)}")
    place = f" at {format_location(where)}" if where and not isinstance(error, SyntaxError) else ""
    return Ending(1, f"The program ended with {type(error).__name__}{place}, so the rest of it did not run.")


def wait_for_threads() -> None:
    """Python waits for them before it exits, and they must find the device still there."""
    for thread in threading.enumerate():
        # An executor's workers end only at exit, when they are told to.
        home = str(getattr(getattr(thread, "_target", None), "__module__", type(thread).__module__))
        if thread is not threading.current_thread() and not thread.daemon and "concurrent" not in home:
            thread.join()


def _exit(code: object) -> Ending:
    if code is not None and not isinstance(code, int):
        print(code, file=sys.stderr)
        code = 1
    return Ending(code, f"The program exited with status {code}.") if code else Ending()


def _print_traceback(error: BaseException) -> None:
    pending, seen = [error], set()
    while pending:
        each = pending.pop()
        if id(each) not in seen:
            seen.add(id(each))
            hide_our_frames(each)
            pending += filter(None, (each.__cause__, each.__context__, *getattr(each, "exceptions", ())))
    sys.excepthook(type(error), error, error.__traceback__)
