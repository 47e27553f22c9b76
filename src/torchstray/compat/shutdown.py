"""The private names that are needed to end a process in good order."""

import atexit
import sys
import threading
import weakref
from multiprocessing import util
from types import FrameType

from torchstray.compat.internals import Internal

OPEN_CHECKPOINT = Internal(
    "torch.serialization", "_open_zipfile_writer", "`torch.save` opens its file in C++, with no audit event."
)


def join_threads() -> None:
    """Mark the main thread as ended, stop the executors, and wait for each thread that is no daemon."""
    threading._shutdown()  # type: ignore[attr-defined]


def run_exit_handlers() -> None:
    """Run and unregister all that was given to `atexit`. That joins `multiprocessing`'s children too."""
    atexit._run_exitfuncs()


def release_semaphores() -> None:
    """Remove the named semaphores and the scratch folder of `multiprocessing`, without waiting for anyone."""
    for finalizer in list(util._finalizer_registry.values()):  # type: ignore[attr-defined]
        if getattr(finalizer._callback, "__name__", "") in ("_cleanup", "_remove_temp_dir"):
            finalizer()


def other_threads_frames() -> list[FrameType]:
    """The innermost frame of each thread but this one."""
    return [frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident()]


def disown_finalizers() -> None:
    """In a forked child: leave what the parent cleans up at exit, such as its temporary folders, to it."""
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False
