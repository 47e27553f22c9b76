"""The disk as it really is: Python's file functions, taken before the overlay replaces them."""

import errno
import io
import os
import stat as modes
import sys
from collections.abc import Iterator
from contextlib import contextmanager

if sys.platform != "win32":
    import fcntl

chdir, chmod, getcwd, listdir, lstat, mkdir = os.chdir, os.chmod, os.getcwd, os.listdir, os.lstat, os.mkdir
readlink, rename, rmdir, stat, symlink = os.readlink, os.rename, os.rmdir, os.stat, os.symlink
access, unlink, utime, open_descriptor, open_file = os.access, os.unlink, os.utime, os.open, io.open

_CHUNK = 2**20


def status(path: str) -> os.stat_result | None:
    """Of a link itself, not of its target. None if nothing is there."""
    try:
        return lstat(path)
    except OSError:
        return None


def is_folder(path: str) -> bool:
    return (found := status(path)) is not None and modes.S_ISDIR(found.st_mode)


def is_file(path: str) -> bool:
    return (found := status(path)) is not None and modes.S_ISREG(found.st_mode)


def has_holes(path: str) -> bool:
    return is_file(path) and (found := stat(path)).st_size > found.st_blocks * 512 + _CHUNK


def is_same(one: str | int, other: str) -> bool:
    try:
        return os.path.samestat(stat(one), stat(other))
    except OSError:
        return False


def path_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return readlink(f"/proc/self/fd/{descriptor}")


def can_list(path: str) -> bool:
    return access(path, os.R_OK)


def can_write(descriptor: int) -> bool:
    return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY


@contextmanager
def locked(path: str) -> Iterator[None]:
    """While no other process or thread holds the lock at `path`."""
    with open_file(path, "wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # Closing is not enough if another thread has forked.


def link_target(path: str) -> str | None:
    try:
        return readlink(path)
    except OSError:
        return None


def copy(source: str, target: str) -> None:
    """Keeps the mode and the times."""
    copy_content(source, target)
    original = stat(source)
    chmod(target, modes.S_IMODE(original.st_mode) | modes.S_IWUSR)
    utime(target, ns=(original.st_atime_ns, original.st_mtime_ns))


def copy_content(source: str, target: str) -> None:
    """A hole stays a hole: a checkpoint of hollow tensors is little else."""
    with open_file(source, "rb", buffering=0) as reader, open_file(target, "wb") as writer:
        writer.truncate(size := stat(source).st_size)
        position = 0
        while (position := _next_data(reader.fileno(), position, size)) < size:
            writer.seek(position)
            position += writer.write(os.pread(reader.fileno(), _CHUNK, position)) or size


def _next_data(descriptor: int, position: int, size: int) -> int:
    try:
        return os.lseek(descriptor, position, os.SEEK_DATA)
    except OSError as error:
        return size if error.errno == errno.ENXIO else position


def append_line(path: str, line: str) -> None:
    """In one write, so that the lines of several processes do not mix."""
    with open_file(path, "ab", buffering=0) as file:
        file.write(line.encode() + b"\n")


def lines_of(path: str) -> list[str]:
    with open_file(path, encoding="utf-8") as file:
        return file.read().splitlines()
