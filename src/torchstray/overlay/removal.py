"""Removes a scratch folder, however its owner ends."""

import os
import shutil
import stat
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torchstray.overlay import disk

_WHEN_INPUT_ENDS = 'read -r _; rm -rf -- "$0"'
_MANAGER_LINGERS = 3.0


@contextmanager
def removed_afterwards(folder: Path) -> Iterator[None]:
    """If this process is killed outright, a waiting shell does it. A forked child does nothing."""
    owner = os.getpid()
    waiting = subprocess.Popen(
        ["/bin/sh", "-c", _WHEN_INPUT_ENDS, folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        yield
    finally:
        if os.getpid() == owner:
            _wait_for_shared_memory(folder)
            remove(folder)
            waiting.communicate(b"\n")


def _wait_for_shared_memory(folder: Path) -> None:
    """On macOS torch runs a manager for it, which outlives the program and aborts if its folder goes."""
    deadline = time.monotonic() + _MANAGER_LINGERS
    while any(folder.glob("tmp/torch-shm-dir-*")) and time.monotonic() < deadline:
        time.sleep(0.05)


def remove(folder: Path) -> None:
    for parent, names, _ in os.walk(folder):  # The program may have made a folder read-only.
        for path in filter(disk.is_folder, (f"{parent}/{name}" for name in names)):
            with suppress(OSError):
                disk.chmod(path, stat.S_IRWXU)
    shutil.rmtree(folder, ignore_errors=True)
