"""The other processes of a run. The first one hears from them, waits for them, and ends them."""

import inspect
import multiprocessing
import os
import pickle
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from torchstray.analysis.stack import is_installed
from torchstray.compat.hooks import around
from torchstray.compat.patching import patched
from torchstray.compat.processes import patient_launchers, torch_first_in_spawned_children, work_of
from torchstray.diagnose.subprocesses import inherited
from torchstray.report.report import Report
from torchstray.report.wording import counted
from torchstray.running.child_results import ChildResult, results_in, total
from torchstray.running.process_tree import WAKE_SIGNAL, end_processes, send, woken_by_signal
from torchstray.running.ranks import living_ranks, own_rank
from torchstray.running.sudden_endings import end_process

_OPTIONS = "options.pickle"
_TIME_TO_FINISH = 15.0
_TIME_TO_DIE = 2.0
_IS_LINUX = sys.platform == "linux"
_SPAWNED = (
    "Child processes were spawned, as this system does by default. Linux forks them, so a worker that uses "
    "the device may fail only there, and one that cannot be pickled, or a script with no `__main__` guard, "
    "only here."
)


class ChildProcesses:
    def __init__(self) -> None:
        self.folder = Path()
        self._main_pid = os.getpid()
        self._started: list[BaseProcess] = []
        self.caveats: tuple[str, ...] = ()
        """How the children differ from those of the same program on a Linux server."""
        self._stragglers = 0
        self._is_stopping = False

    @contextmanager
    def followed(self, join: Callable[[str, int], object], options: object) -> Iterator[None]:
        """A Python that is started meanwhile calls `join(folder, process id of this one)`."""
        self.folder = Path(tempfile.mkdtemp(prefix="torchstray-"))
        with ExitStack() as stack:
            stack.callback(self.close)
            (self.folder / _OPTIONS).write_bytes(pickle.dumps(options))
            stack.enter_context(inherited(join, str(self.folder), self._main_pid))
            stack.enter_context(patient_launchers())
            stack.enter_context(torch_first_in_spawned_children())
            reason = "Afterwards a process no longer says what it runs."
            stack.enter_context(patched([around(BaseProcess, "start", self._starting, reason)]))
            yield

    def heard(self, stop: Callable[[], None]) -> AbstractContextManager[None]:
        """Call `stop` when a child reaches `--steps`."""

        def on_wake() -> None:
            if os.getpid() != self._main_pid:
                leave_if_over(self.folder)
            # A process that is a rank itself is about to reach the limit too.
            elif self.result().reached_steps and own_rank() is None and not self._is_stopping:
                self._is_stopping = True
                stop()

        return woken_by_signal(on_wake)

    def join(self) -> None:
        """Wait as Python does before it exits, but leave the process able to go on."""
        for process in filter(_is_alive, self._started):
            process.join()

    def let_finish(self) -> None:
        """A launcher need not wait for its ranks, but the report must."""
        self._wait(_TIME_TO_FINISH, self._working)

    def end_stragglers(self) -> None:
        self._wait(_TIME_TO_DIE, self._working)
        self._stragglers = len(self._working())
        # A rank that is still starting finds no options, and ends by itself.
        (self.folder / _OPTIONS).unlink(missing_ok=True)
        end_processes(self._living())
        self._wait(_TIME_TO_DIE, self._living)

    def result(self) -> ChildResult:
        """Of all the other processes together."""
        results = results_in(self.folder)
        if self._stragglers:
            caveat = f"Ended {counted(self._stragglers, 'rank')} that the program left running."
            results.append(ChildResult(Report(caveats=(caveat,), complete=False)))
        return total(results)

    def close(self) -> None:
        """Tell the children that the run is over."""
        if os.getpid() == self._main_pid:
            shutil.rmtree(self.folder, ignore_errors=True)

    @contextmanager
    def _starting(self, process: BaseProcess) -> Iterator[None]:
        if not _IS_LINUX and isinstance(process, multiprocessing.Process):  # It has no method of its own.
            is_forked = multiprocessing.get_start_method(allow_none=True) == "fork"
            self.caveats = () if is_forked else (_SPAWNED,)
        is_the_programs = not process.daemon and _is_own_work(work_of(process))
        yield
        if is_the_programs:
            self._started = [*filter(_is_alive, self._started), process]

    def _living(self) -> list[int]:
        started = [process.pid for process in self._started if _is_alive(process) and process.pid]
        return [*started, *living_ranks(self.folder)]

    def _working(self) -> list[int]:
        stopped = {result.pid for result in results_in(self.folder) if result.reached_steps}
        return [pid for pid in self._living() if pid not in stopped]

    def _wait(self, seconds: float, awaited: Callable[[], list[int]]) -> None:
        deadline = time.monotonic() + seconds
        with suppress(KeyboardInterrupt):
            while awaited() and time.monotonic() < deadline:
                time.sleep(0.02)


def options_in(folder: Path) -> Any:
    """What the run was started with, or None once it is over."""
    try:
        return pickle.loads((folder / _OPTIONS).read_bytes())
    except FileNotFoundError:
        return None


def stop_child(folder: Path, main_pid: int) -> None:
    """End a child that has reached `--steps`, but only with the run.

    If it left at once, its launcher would go on as if training were complete, and slower ranks would fail.
    """

    def wait_for_the_run() -> int:
        deadline = time.monotonic() + 2 * _TIME_TO_FINISH
        while WAKE_SIGNAL and not _is_over(folder) and time.monotonic() < deadline:
            send(WAKE_SIGNAL, [main_pid])
            time.sleep(0.1)
        return 0

    end_process(wait_for_the_run)


def leave_if_over(folder: Path) -> None:
    """End this child without unwinding it, if the first process has ended the run."""
    if _is_over(folder):
        end_process(lambda: 0)


def _is_over(folder: Path) -> bool:
    return not (folder / _OPTIONS).exists()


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
