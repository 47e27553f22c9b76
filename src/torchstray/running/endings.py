"""The ways in which a program can end, each handled as Python handles it."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torchstray.analysis.stack import is_installed, raised_at
from torchstray.compat.frames import hide_our_frames
from torchstray.compat.patching import Patch, patched
from torchstray.devices.errors import NotSimulatedError
from torchstray.diagnose.findings import first_line, format_location
from torchstray.report.statuses import INTERRUPTED, UNUSABLE
from torchstray.running.child_results import ChildResult

_REPORTED = "_torchstray_reported"
_NO_RANK = "environment variable RANK expected"
_LAUNCHER = "It expects torchrun: put `-m torch.distributed.run` before the script's name."


class StepLimitReached(BaseException):
    """Not an `Exception`, so that a training loop's own handlers let it pass."""


@dataclass(frozen=True)
class Ending:
    status: int = 0
    caveat: str | None = None

    def given(self, children: ChildResult, swallowed: "SwallowedErrors") -> "Ending":
        """This ending, in the light of what ended the program's other processes and threads."""
        if self.status:  # A launcher ends in the same way whatever ended its ranks.
            return Ending(UNUSABLE) if children.was_not_simulated else self
        if children.was_not_simulated or swallowed.was_not_simulated:
            return Ending(UNUSABLE, self.caveat)
        return STOPPED if children.reached_steps else self


STOPPED = Ending(0, "Stopped by --steps, so the rest of the program did not run.")


class SwallowedErrors:
    """Notes the errors that cut part of a program short, and let the rest go on."""

    def __init__(self) -> None:
        self.caveats: dict[str, None] = {}
        self.was_not_simulated = False
        """Whether a limit of the simulator ended a thread."""

    @contextmanager
    def installed(self) -> Iterator[None]:
        print_error = threading.excepthook

        def on_thread_error(failure: threading.ExceptHookArgs) -> None:
            if isinstance(failure.exc_value, Exception):
                self.was_not_simulated |= isinstance(failure.exc_value, NotSimulatedError)
                self.caveats[cause_of_death("A thread", failure.exc_value)] = None
            print_error(failure)

        patches = [
            Patch(threading, "excepthook", on_thread_error, "The program's status does not show it."),
            Patch(
                NotSimulatedError,
                "__del__",
                lambda error: self._on_dropped(error),
                "Nothing tells of a catch.",
            ),
        ]
        with patched(patches):
            yield

    def _on_dropped(self, error: NotSimulatedError) -> None:
        """A traceback starts where the error was caught. A library that catches it has another way to go."""
        catcher = error.__traceback__ and error.__traceback__.tb_frame
        if catcher and not is_installed(catcher.f_code.co_filename) and not hasattr(error, _REPORTED):
            where = format_location(raised_at(error))
            self.caveats[f"The program caught a limit of the simulator at {where}: {first_line(error)}"] = (
                None
            )


def cause_of_death(name: str, error: BaseException) -> str:
    """A caveat on the thread or process of that `name`."""
    where = format_location(raised_at(error))
    if isinstance(error, NotSimulatedError):
        setattr(error, _REPORTED, True)
        return f"{name} was stopped at {where} by a limit of the simulator: {first_line(error)}"
    if "invalid device ordinal" in first_line(error):
        return f"{name} asked at {where} for a GPU that is not there. `--gpus` sets how many are."
    return f"{name} ended with {type(error).__name__} at {where}."


def error_behind(error: BaseException) -> BaseException:
    """Hydra, click and many programs catch an error, print it, and exit. It is still what ended them."""
    is_failure = isinstance(error, SystemExit) and error.code
    return error.__context__ if is_failure and isinstance(error.__context__, Exception) else error


def end_with(error: BaseException) -> Ending:
    """Print what Python prints for an uncaught `error`."""
    if isinstance(error, StepLimitReached):
        return STOPPED
    if isinstance(error, KeyboardInterrupt):
        return Ending(INTERRUPTED, "Interrupted, so the rest of the program did not run.")
    if not isinstance(error, SystemExit):
        _print_traceback(error)
        return _crash(error, 1)
    ending, cause = _exit(error.code), error_behind(error)
    return ending if cause is error else _crash(cause, ending.status)


def _crash(error: BaseException, status: int) -> Ending:
    where = raised_at(error)
    if isinstance(error, NotSimulatedError):
        setattr(error, _REPORTED, True)
        cause = "a limit of the simulator, not by a fault of the program"
        return Ending(UNUSABLE, f"Stopped at {format_location(where)} by {cause}: {first_line(error)}")
    place = f" at {format_location(where)}" if where and not isinstance(error, SyntaxError) else ""
    caveat = f"The program ended with {type(error).__name__}{place}, so the rest of it did not run."
    return Ending(status, f"{caveat} {_LAUNCHER}" if _NO_RANK in first_line(error) else caveat)


def wait_for_threads() -> None:
    """Wait as Python does before it exits, but leave the process able to go on."""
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
