"""Finds and ends the processes that this one has started, and those that they have started."""

import multiprocessing
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

WAKE_SIGNAL: int | None = getattr(signal, "SIGURG", None)
"""Asks another process of the run to look at the run's folder. Any other process ignores it."""

_KILL_SIGNAL: int = getattr(signal, "SIGKILL", signal.SIGTERM)
_TIME_TO_FLUSH = 2.0
_CLEANERS = ("multiprocessing.resource_tracker", "torch_shm_manager")
"""These remove shared memory once the others are gone, and then end by themselves."""


def descendants(spared: Collection[int] = ()) -> list[int]:
    """Their process ids, parents first. The processes in `spared` and those below them are left out."""
    parents = _parents()
    found = [os.getpid()]
    for ancestor in found:
        found += [pid for pid, parent in parents.items() if parent == ancestor and pid not in spared]
    return found[1:]


def end_processes(pids: list[int]) -> None:
    """Give each a moment to flush its files, and kill the rest.

    There is no SIGTERM, since a job's handler for that often saves a checkpoint over the last one.
    """
    send(WAKE_SIGNAL, pids)
    deadline = time.monotonic() + _TIME_TO_FLUSH
    while pids and time.monotonic() < deadline:
        time.sleep(0.05)
        living = _parents()
        pids = [pid for pid in pids if pid in living]
    send(_KILL_SIGNAL, pids)


def send(number: int | None, pids: Collection[int]) -> None:
    """Does nothing for a signal that this system lacks, or a process that is gone."""
    for pid in pids:
        if number is not None:
            with suppress(OSError):
                os.kill(pid, number)


@contextmanager
def woken_by_signal(callback: Callable[[], None]) -> Iterator[None]:
    """Call back at each `WAKE_SIGNAL`. Only the main thread can ask for that."""
    with ExitStack() as stack:
        if WAKE_SIGNAL and threading.current_thread() is threading.main_thread():
            previous = signal.signal(WAKE_SIGNAL, lambda *_: callback())
            stack.callback(signal.signal, WAKE_SIGNAL, previous)
        yield


def _parents() -> dict[int, int]:
    """The parent of each living process."""
    if Path("/proc/self/stat").exists():
        return _from_proc()
    try:
        return _from_ps()
    except OSError:  # As on Windows.
        return {child.pid: os.getpid() for child in multiprocessing.active_children() if child.pid}


def _from_proc() -> dict[int, int]:
    parents = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, ValueError):
            state, parent = (folder / "stat").read_bytes().rpartition(b")")[2].split()[:2]
            if state != b"Z" and not _is_cleaner(os.fsdecode((folder / "cmdline").read_bytes())):
                parents[int(folder.name)] = int(parent)
    return parents


def _from_ps() -> dict[int, int]:
    command = ["ps", "-Aww", "-o", "pid=", "-o", "ppid=", "-o", "state=", "-o", "args="]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, errors="replace") as ps:
        rows = [line.split(maxsplit=3) for line in ps.communicate()[0].splitlines()]
    living = (row for row in rows if len(row) == 4 and not row[2].startswith("Z") and not _is_cleaner(row[3]))
    return {int(pid): int(parent) for pid, parent, *_ in living if int(pid) != ps.pid}


def _is_cleaner(command: str) -> bool:
    return any(name in command for name in _CLEANERS)
