"""Ends a process without unwinding its program, and catches the program's own ways of doing so.

No `except`, `finally` or `atexit` code runs. So none can keep the run going, or save over a checkpoint.
"""

import os
import signal
import subprocess
import threading
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from os import _exit
from pathlib import Path
from typing import Any

from torchstray.compat.patching import Patch, patched
from torchstray.report.statuses import INTERRUPTED, UNUSABLE
from torchstray.running.endings import Ending
from torchstray.running.open_files import close_files, flush_files, other_threads_held, wait_forever
from torchstray.running.process_tree import descendants, end_processes

_FATAL_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_REASON = "The process would end with no report."
_ending_threads: dict[int, int] = {}
"""By process id, since a fork has a copy."""


def claim_ending() -> bool:
    """Become the thread that ends this process. False if it already is; if another is, this never returns."""
    if _ending_threads.get(os.getpid()) == threading.get_ident():
        return False
    if _ending_threads.setdefault(os.getpid(), threading.get_ident()) != threading.get_ident():
        wait_forever()
    return True


def end_process(last_words: Callable[[], int], spared: Collection[int] = ()) -> None:
    """Flush files, call `last_words`, end the children that are not `spared`, and exit with what it gave.

    This returns only to a signal handler that has interrupted it.
    """
    if not claim_ending():
        return
    status = UNUSABLE
    try:
        if hasattr(signal, "SIGCHLD") and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # A DataLoader's handler raises when a worker dies.
        with other_threads_held():
            try:
                flush_files()
                status = last_words()
            except Exception:
                traceback.print_exc()
            finally:
                close_files()
                end_processes(descendants(spared))
                _exit(status)
    finally:
        _exit(status)


@contextmanager
def sudden_endings_caught(end: Callable[[Ending], None]) -> Iterator[None]:
    """Call `end` in place of dying by SIGTERM, `os._exit` or `os.exec*`. Forked children are left alone."""
    pid = os.getpid()

    def exit_now(status: int) -> None:
        if os.getpid() == pid:
            end(Ending(status, f"The program called os._exit({status}), so the rest of it did not run."))
        _exit(status)

    def execute(original: Any, path: Any, argv: Sequence[Any], env: Mapping[Any, Any] | None = None) -> None:
        # `execvp` tries each folder of PATH in turn, and needs the errors.
        if os.getpid() == pid and not isinstance(path, int) and _is_executable(os.fsdecode(path)):
            end(_run_in_place(os.fsdecode(path), argv, env))
        original(path, argv, *([] if env is None else [env]))

    patches = [Patch(os, name, partial(execute, getattr(os, name)), _REASON) for name in ("execv", "execve")]
    with patched([Patch(os, "_exit", exit_now, _REASON), *patches]), _fatal_signals_caught(end):
        yield


def _is_executable(path: str) -> bool:
    return Path(path).is_file() and os.access(path, os.X_OK)


def _run_in_place(path: str, argv: Sequence[Any], env: Mapping[Any, Any] | None) -> Ending:
    """Run the new program as a child, so that this process is still there to report."""
    flush_files()
    caveat = f"The program replaced itself with {Path(path).name}, so the rest of it did not run."
    try:
        status = subprocess.call(argv, executable=Path(path).absolute(), env=env, close_fds=False)
    except KeyboardInterrupt:
        status = INTERRUPTED
    return Ending(status if status >= 0 else 128 - status, caveat)


@contextmanager
def _fatal_signals_caught(end: Callable[[Ending], None]) -> Iterator[None]:
    """The program sees our handler as the default, since libraries call a handler that they replace."""
    pid, get_handler, set_handler = os.getpid(), signal.getsignal, signal.signal
    is_active = True

    def on_signal(number: int, _frame: object) -> None:
        name = signal.Signals(number).name
        end(Ending(128 + number, f"Ended by {name}, so the rest of the program did not run."))

    def disguised(handler: Any) -> Any:
        return signal.SIG_DFL if handler is on_signal else handler

    def set_unless_default(signalnum: int, handler: Any) -> Any:
        is_ours = (
            is_active and os.getpid() == pid and signalnum in _FATAL_SIGNALS and handler == signal.SIG_DFL
        )
        return disguised(set_handler(signalnum, on_signal if is_ours else handler))

    def uninstall() -> None:
        for number in _FATAL_SIGNALS:
            if get_handler(number) is on_signal:
                set_handler(number, signal.SIG_DFL)

    with ExitStack() as stack:
        stack.callback(uninstall)
        for number in _FATAL_SIGNALS:
            if get_handler(number) == signal.SIG_DFL:
                set_handler(number, on_signal)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=uninstall)
        getter = Patch(signal, "getsignal", lambda signalnum: disguised(get_handler(signalnum)), _REASON)
        stack.enter_context(patched([getter, Patch(signal, "signal", set_unless_default, _REASON)]))
        try:
            yield
        finally:
            is_active = False
