"""Keeps the program's files whole when its process ends without unwinding the program."""

import ctypes
import gc
import io
import logging
import os
import sys
import tarfile
import tempfile
import threading
import time
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torchstray.analysis.stack import frames
from torchstray.compat.hooks import around
from torchstray.compat.patching import patched
from torchstray.compat.shutdown import OPEN_CHECKPOINT, other_threads_frames, release_semaphores

_TIME_TO_FLUSH = 10.0
_TIME_TO_SAVE = 120.0
_CHANGES = frozenset({"os.rename", "os.remove", "os.truncate", "os.system", "subprocess.Popen"})
_SAVERS = frozenset({"save", "savez", "savez_compressed", "save_file"})
_SAVING_LIBRARIES = frozenset({"torch", "numpy", "safetensors"})
_BUFFERING_CLASSES = {
    "h5py": "File",
    "torch.utils.tensorboard": "SummaryWriter",
    "tensorboardX": "SummaryWriter",
}
_ours = threading.local()
_first_pid = os.getpid()

if hasattr(os, "register_at_fork"):
    # This hides the parent's files from `gc.get_objects`: a fork that flushed them would write them twice.
    os.register_at_fork(after_in_child=gc.freeze)


@contextmanager
def other_threads_held() -> Iterator[None]:
    """Let other threads finish the checkpoints that they are writing, and stop each at its next change.

    That cannot be undone, so the process must end inside the block.
    """

    def hold(*_: object) -> None:
        if not hasattr(_ours, "is_ours"):
            wait_forever()

    @contextmanager
    def holding(*_: object, **__: object) -> Iterator[None]:
        hold()
        yield

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            hold()

    _ours.is_ours = True
    sys.addaudithook(audit)
    with patched([around(OPEN_CHECKPOINT.owner, OPEN_CHECKPOINT.name, holding, OPEN_CHECKPOINT.reason)]):
        deadline = time.monotonic() + _TIME_TO_SAVE
        while _is_another_thread_saving() and time.monotonic() < deadline:
            time.sleep(0.02)
        yield


def wait_forever() -> None:
    """For a thread that must do no more, in a process that another thread is ending."""
    while True:
        with suppress(BaseException):
            time.sleep(60)


def flush_files() -> None:
    """Write out what is still in a buffer."""
    writers = [getattr(sys.modules.get(module), name, None) for module, name in _BUFFERING_CLASSES.items()]
    kinds = (logging.Handler, *filter(None, writers), io.TextIOBase, io.IOBase)
    _attempt("flush", [*_instances(*kinds), sys.stdout, sys.stderr])
    if os.getpid() == _first_pid and sys.platform != "win32":
        ctypes.CDLL(None).fflush(None)


def close_files() -> None:
    """Finish the files that are valid only once they are closed, and remove the temporary ones."""
    wrapper = getattr(tempfile, "_TemporaryFileWrapper", tarfile.TarFile)
    files = _instances(tarfile.TarFile, zipfile.ZipFile, wrapper, io.IOBase)
    # A compressed file writes its end to a buffer, so those are closed last.
    files.sort(key=lambda each: type(each).__module__ == "_io")
    _attempt("close", [each for each in files if type(each) is not io.FileIO])
    _attempt("cleanup", _instances(tempfile.TemporaryDirectory))
    if os.getpid() == _first_pid:
        release_semaphores()


def _instances(*kinds: type) -> list[Any]:
    """The live objects of these classes, in the order of the classes. No code of theirs runs."""
    if os.getpid() == _first_pid:
        gc.unfreeze()
    objects = gc.get_objects()
    ranks = {
        cls: min(matches)
        for cls in set(map(type, objects))
        if (matches := [rank for rank, kind in enumerate(kinds) if _is_subclass(cls, kind)])
    }
    return sorted((each for each in objects if type(each) in ranks), key=lambda each: ranks[type(each)])


def _is_subclass(cls: type, kind: type) -> bool:
    try:
        return issubclass(cls, kind)
    except TypeError:
        return False


def _attempt(method: str, objects: list[Any]) -> None:
    """Call a method of each, in a thread that can be given up on: a pipe may be full, or a lock held."""

    def work() -> None:
        _ours.is_ours = True
        while objects:
            with suppress(Exception):
                each = objects.pop(0)
                # Another thread may be waiting to read, with the file's lock.
                if not isinstance(each, io.IOBase) or each.writable():
                    getattr(each, method)()

    while objects:
        worker = threading.Thread(target=work, daemon=True)
        worker.start()
        worker.join(_TIME_TO_FLUSH)


def _is_another_thread_saving() -> bool:
    return any(
        frame.f_code.co_name in _SAVERS
        and not _SAVING_LIBRARIES.isdisjoint(Path(frame.f_code.co_filename).parts)
        for innermost in other_threads_frames()
        if innermost.f_code is not wait_forever.__code__
        for frame in frames(innermost)
    )
