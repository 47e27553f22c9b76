"""A status line at the foot of the terminal.

The rest of the screen becomes a scrolling region, so the program's streams are left untouched: its prints,
progress bars, C libraries and child processes all write as they always do.
"""

import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_INTERVAL = 0.5
_SAVE, _RESTORE = "\x1b7", "\x1b8"
_RELEASE = f"{_SAVE}\x1b[r\x1b[999;1H\x1b[2K{_RESTORE}"
# A program that is killed, or calls `os._exit`, cannot tidy up. This process does when its input closes.
_RESTORER = f"import os; os.read(0, 1); os.write(2, {_RELEASE.encode()!r})"


@contextmanager
def progress_shown(status: Callable[[], str]) -> Iterator[None]:
    if not sys.stderr.isatty() or os.environ.get("TERM", "dumb") == "dumb":
        yield
        return
    done = threading.Event()
    painter = threading.Thread(target=_paint, args=(sys.stderr.fileno(), status, done), daemon=True)
    command = [sys.executable, "-I", "-S", "-c", _RESTORER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as restorer:
        painter.start()
        try:
            yield
        finally:
            done.set()
            painter.join()
            restorer.communicate(b".")  # A forked child may hold the pipe open, so closing it is not enough.


def _paint(descriptor: int, status: Callable[[], str], done: threading.Event) -> None:
    reserved = 0
    while not done.wait(_INTERVAL):
        with suppress(OSError):
            columns, rows = os.get_terminal_size(descriptor)
            if rows < 3:
                continue
            # Scroll one line if the cursor is on the last, without changing its column.
            reserve = f"\x1bD\x1b[A{_SAVE}\x1b[1;{rows - 1}r{_RESTORE}" if rows != reserved else ""
            text = f"torchstray: {status()}. Ctrl-C gives the report so far."[: columns - 1]
            os.write(descriptor, f"{reserve}{_SAVE}\x1b[{rows};1H\x1b[2K{text}{_RESTORE}".encode())
            reserved = rows
