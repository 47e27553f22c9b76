"""Appends to a file that all the processes of a run share."""

import os
from contextlib import suppress
from os import close, write
from os import open as open_descriptor


def append_to_log(path: str | os.PathLike[str], record: bytes) -> None:
    """In one write, so that records do not mix. Does nothing once the run has removed its folder.

    The file is opened each time, since the program may close any descriptor.
    """
    with suppress(OSError):
        descriptor = open_descriptor(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            write(descriptor, record)
        finally:
            close(descriptor)
