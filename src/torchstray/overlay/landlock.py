"""The backstop: Linux's Landlock, with which a process gives up writing, for itself and for its children."""

import ctypes
import os
import struct
import sys
from collections.abc import Iterable

from torchstray.overlay import disk

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_NO_NEW_PRIVILEGES = 38
_OPEN_AS_PATH = getattr(os, "O_PATH", 0)
_WRITE_FILE, _TRUNCATE = 1 << 1, 1 << 14
_REMOVE_AND_MAKE = sum(1 << bit for bit in range(4, 13))
_MOVE_BETWEEN_FOLDERS = 1 << 13


def is_available() -> bool:
    """The first version forbids every move between folders, which the overlay itself needs."""
    return _version() >= 2


def write_only_to(folders: Iterable[str], files: Iterable[str]) -> None:
    """From now on, in this thread and whatever it starts. This cannot be undone.

    Anything may be done in `folders`. Of `files`, and those below them, only the content may be changed.
    """
    content = _WRITE_FILE | (_TRUNCATE if _version() >= 3 else 0)
    everything = content | _REMOVE_AND_MAKE | _MOVE_BETWEEN_FOLDERS
    ruleset = _checked(_call(_CREATE_RULESET, struct.pack("Q", everything), 8, 0))
    try:
        for path in filter(disk.is_folder, folders):
            _allow(ruleset, path, everything)
        for path in files:
            _allow(ruleset, path, content)
        _checked(_libc().prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0))))
        _checked(_call(_RESTRICT_SELF, ruleset, 0))
    finally:
        os.close(ruleset)


def _allow(ruleset: int, path: str, rights: int) -> None:
    descriptor = disk.open_descriptor(path, _OPEN_AS_PATH)
    try:
        _checked(_call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0))
    finally:
        os.close(descriptor)


def _version() -> int:
    return _call(_CREATE_RULESET, None, 0, _ASK_VERSION) if sys.platform == "linux" else 0


def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _call(*arguments: int | bytes | None) -> int:
    return int(_libc().syscall(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments)))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    return result
