"""Write a user's file so that only its content changes, and a failure loses nothing."""

import errno
import os
import shutil
import tempfile
from pathlib import Path


def replace_file(path: Path, content: bytes) -> None:
    """Give an existing file new content, keeping its owner, mode, extended attributes and links.

    The file is replaced in one step where a copy can be its equal, and otherwise written in place.
    """
    target = path.resolve()
    status = target.stat()
    if not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, "it is read-only")
    if status.st_nlink > 1:
        _overwrite(target, content)
        return
    try:
        _swap_in_copy(target, content, status)
    except PermissionError:  # The folder is read-only, or the file is another user's.
        _overwrite(target, content)


def _swap_in_copy(target: Path, content: bytes, status: os.stat_result) -> None:
    descriptor, name = tempfile.mkstemp(dir=target.parent, prefix=".torchstray-")
    copy = Path(name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            made = os.fstat(descriptor)
        if (made.st_uid, made.st_gid) != (status.st_uid, status.st_gid):
            os.chown(copy, status.st_uid, status.st_gid)
        shutil.copystat(target, copy)
        os.utime(copy)
        copy.replace(target)
    finally:
        copy.unlink(missing_ok=True)


def _overwrite(target: Path, content: bytes) -> None:
    before = target.read_bytes()
    try:
        _write_from_start(target, content)
    except BaseException:
        _write_from_start(target, before)
        raise


def _write_from_start(target: Path, content: bytes) -> None:
    # Cutting the file last keeps its blocks, so the old content still fits if the disk is full.
    with target.open("r+b") as file:
        file.write(content)
        file.truncate()
