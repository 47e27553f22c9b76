"""The other processes of a run. The first one hears from them, waits for them, and ends them."""

import inspect
import os
import pickle
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from torchstray.analysis.stack import is_installed
from torchstray.compat.hooks import around
from torchstray.compat.patching import patched
from torchstray.compat.processes import patient_launchers, work_of
from torchstray.diagnose.subprocesses import inherited
from torchstray.report.report import Report
from torchstray.report.wording import counted
from torchstray.running.child_results import ChildResult, results_in, total
from torchstray.running.endings import StepLimitReached
from torchstray.running.ranks import living_ranks, own_rank

_OPTIONS = "options.pickle"
# Libraries leave it alone, and a process that does not expect it ignores it.
_STEP_LIMIT_SIGNAL = getattr(signal, "SIGURG", None)
_TIME_TO_FINISH = 15.0
_TIME_TO_DIE = 2.0


class ChildProcesses:
    def __init__(self) -> None:
        self.folder = Path()
        self._main_pid = os.getpid()
        self._started: list[BaseProcess] = []
        self._final: list[ChildResult] | None = []

    @contextmanager
    def followed(self, join: Callable[[str, int], object], options: object) -> Iterator[None]:
        """A Python that is started meanwhile calls `join(folder, process id of this one)`."""
        self.folder = Path(tempfile.mkdtemp(prefix="torchstray-"))
        self._final = None
        with ExitStack() as stack:
            stack.callback(self._close)
            (self.folder / _OPTIONS).write_bytes(pickle.dumps(options))
            stack.enter_context(inherited(join, str(self.folder), self._main_pid))
            stack.enter_context(patient_launchers())
            reason = "Afterwards a process no longer says what it runs."
            stack.enter_context(patched([around(BaseProcess, "start", self._starting, reason)]))
            yield

    @contextmanager
    def awaited(self) -> Iterator[None]:
        """Around the program: it ends when a child reaches `--steps`, and otherwise when its children do."""
        with ExitStack() as stack:
            if _STEP_LIMIT_SIGNAL and threading.current_thread() is threading.main_thread():
                previous = signal.signal(_STEP_LIMIT_SIGNAL, self._on_step_limit)
                stack.callback(signal.signal, _STEP_LIMIT_SIGNAL, previous)
            yield
            for process in filter(_is_alive, self._started):
                process.join()

    def let_finish(self) -> None:
        """A launcher need not wait for its ranks, but the report must."""
        self._wait(_TIME_TO_FINISH)

    def result(self) -> ChildResult:
        """Of all the other processes together."""
        if self._final is None:
            with suppress(FileNotFoundError):  # The progress line asks from another thread.
                return total(results_in(self.folder))
        return total(self._final or [])

    @contextmanager
    def _starting(self, process: BaseProcess) -> Iterator[None]:
        is_the_programs = not process.daemon and _is_own_work(work_of(process))
        yield
        if is_the_programs:
            self._started = [*filter(_is_alive, self._started), process]

    def _on_step_limit(self, number: int, _frame: object) -> None:
        # A process that is a rank itself is about to reach the limit too.
        if self.result().reached_steps and own_rank() is None:
            signal.signal(number, signal.SIG_IGN)
            self.let_finish()
            raise StepLimitReached

    def _living(self) -> list[int]:
        started = [process.pid for process in self._started if _is_alive(process) and process.pid]
        return [*started, *living_ranks(self.folder)]

    def _wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        with suppress(KeyboardInterrupt):
            while self._living() and time.monotonic() < deadline:
                time.sleep(0.02)

    def _close(self) -> None:
        if os.getpid() != self._main_pid:
            return
        self._wait(_TIME_TO_DIE)
        # A rank that is still starting finds no options, and ends by itself.
        (self.folder / _OPTIONS).unlink(missing_ok=True)
        stragglers = self._living()
        # A rank that waits for a collective runs no signal handler.
        for number in (signal.SIGTERM, getattr(signal, "SIGKILL", signal.SIGTERM)):
            for process_id in self._living():
                with suppress(ProcessLookupError):
                    os.kill(process_id, number)
            self._wait(_TIME_TO_DIE)
        self._final = results_in(self.folder)
        if stragglers:
            caveat = f"Ended {counted(len(stragglers), 'rank')} that the program left running."
            self._final.append(ChildResult(Report(caveats=(caveat,))))
        shutil.rmtree(self.folder, ignore_errors=True)


def options_in(folder: Path) -> Any:
    """What the run was started with, or None once it is over."""
    try:
        return pickle.loads((folder / _OPTIONS).read_bytes())
    except FileNotFoundError:
        return None


def tell_of_step_limit(main_pid: int) -> None:
    """Otherwise it would go on as if training were complete."""
    if _STEP_LIMIT_SIGNAL:
        with suppress(ProcessLookupError):
            os.kill(main_pid, _STEP_LIMIT_SIGNAL)


def _is_alive(process: BaseProcess) -> bool:
    try:
        return process.is_alive()
    except (AssertionError, ValueError):  # It is another process's child, or was closed.
        return False


def _is_own_work(work: Callable[..., object]) -> bool:
    """A library's processes, such as those of a pool, end only at exit, when they are told to."""
    module = inspect.getmodule(getattr(work, "func", work))
    if module is None or module.__name__ == "torch.multiprocessing.spawn":
        return module is not None
    return not is_installed(getattr(module, "__file__", None) or "<frozen>")
