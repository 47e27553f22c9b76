"""An overlay's life: it is made, entered by each process of the program, asked what happened, and removed."""

import ctypes
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Self

from torchstray.compat.late_patching import patched_on_import
from torchstray.compat.patching import Patch, patched
from torchstray.overlay import disk, landlock, limits
from torchstray.overlay.caches import real_caches
from torchstray.overlay.changes import Change, ChangeKind, changes_in
from torchstray.overlay.commands import Commands
from torchstray.overlay.file_calls import FileCalls
from torchstray.overlay.native_calls import NativeCalls
from torchstray.overlay.removal import remove, removed_afterwards
from torchstray.overlay.searches import Search, SearchLog
from torchstray.overlay.trackers import Trackers
from torchstray.overlay.tree import Tree

_FOLDER = "_TORCHSTRAY_OVERLAY"
_RESTRICTED = "_TORCHSTRAY_OVERLAY_RESTRICTED"
_STARTUP = str(Path(__file__).with_name("startup"))
_LONGEST_TEMPORARY_FOLDER = 48
_SETTINGS, _SEARCHES, _TRACKERS = "settings.json", "searches", "trackers"


class OverlayError(Exception):
    """The user's files cannot be protected, so the program must not start."""


class Overlay:
    def __init__(self, folder: Path, caches: Sequence[str], has_backstop: bool) -> None:
        self.folder = folder
        self.exchange = folder / "exchange"
        """A real folder, for what the program's processes have to tell the one that launched them."""
        self._caches = caches
        self._has_backstop = has_backstop
        self._tree = Tree(str(folder), caches)
        self._searches = SearchLog(self._tree, str(folder / _SEARCHES))
        self._trackers = Trackers(str(folder / "tmp"), partial(disk.append_line, str(folder / _TRACKERS)))

    @classmethod
    def at(cls, folder: str) -> Self:
        """The overlay that another process made."""
        return cls(Path(folder), **json.loads(Path(folder, _SETTINGS).read_text()))

    def environment(self) -> dict[str, str]:
        """A Python that is started with this enters the overlay before it runs anything."""
        return {**os.environ, **self._variables()}

    def _variables(self) -> dict[str, str]:
        path = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
        return {
            _FOLDER: str(self.folder),
            "PYTHONPATH": os.pathsep.join(path if _STARTUP in path else [_STARTUP, *path]),
            "PYTHONDONTWRITEBYTECODE": "1",
            "TMPDIR": str(self.folder / "tmp"),
            "GIT_OPTIONAL_LOCKS": "0",
            **self._trackers.variables(),
        }

    def enter(self) -> None:
        """For the rest of this process's life, and for its children. The backstop cannot be undone."""
        # A process inherits the backstop, and can add only sixteen.
        if self._has_backstop and os.environ.get(_RESTRICTED) != str(self.folder):
            streams = [f"/proc/self/fd/{number}" for number in (1, 2)]
            files = ["/dev", "/proc", *filter(os.path.isfile, streams)]
            landlock.write_only_to([str(self.folder), "/dev/shm", *self._caches], files)
            os.environ[_RESTRICTED] = str(self.folder)
        redirecting = self.redirecting()
        redirecting.__enter__()
        # Otherwise Python would undo the patches as it shuts down, before the program's last finalizers.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(redirecting))

    @contextmanager
    def redirecting(self) -> Iterator[None]:
        """Send this process's writes to the overlay meanwhile, with no backstop."""
        reason = "Children, bytecode and temporary files must not reach the user's disk either."
        patches = [
            *(Patch(os.environ, *variable, reason) for variable in self._variables().items()),
            Patch(sys, "dont_write_bytecode", True, reason),
            Patch(tempfile, "tempdir", None, reason),
            *FileCalls(self._tree, self._searches).patches(),
            *Commands(self._tree, self._variables() | {"PYTHONPATH": _STARTUP}).patches(),
        ]
        libraries = NativeCalls(self._tree, self._searches).late_patches() | self._trackers.late_patches()
        with patched(patches), patched_on_import(libraries):
            yield

    def write(self, path: Path, content: bytes) -> None:
        """Put a file in the overlay, for the program to find in place of the real one."""
        with disk.open_file(self._tree.writable(self._tree.find(str(path)), keep=False), "wb") as file:
            file.write(content)

    def snapshot(self) -> Callable[[], None]:
        """Returns a function that takes back what was written since, so that a launch can be tried again."""
        upper, kept = self._tree.upper, tempfile.mkdtemp(dir=self.folder)
        copy = partial(shutil.copytree, symlinks=True, copy_function=disk.copy, dirs_exist_ok=True)
        copy(upper, kept)
        searches = (self.folder / _SEARCHES).read_bytes()

        def restore() -> None:
            remove(Path(upper))
            copy(kept, upper)
            (self.folder / _SEARCHES).write_bytes(searches)

        return restore

    def changes(self) -> list[Change]:
        return list(changes_in(self._tree, self._tree.root, (self.folder / _SETTINGS).stat().st_ctime_ns))

    def searches(self) -> list[Search]:
        """Where the program looked in vain for something that it wrote later."""
        written = [change.path for change in self.changes() if change.kind is ChangeKind.CREATED]
        return list(self._searches.answered_by(written))

    @property
    def warning(self) -> str | None:
        """To be shown before the program starts."""
        return None if self._has_backstop else limits.NO_BACKSTOP

    def caveats(self) -> list[str]:
        """For the report: what was not protected, and what was switched off."""
        trackers = ", ".join(sorted(set(disk.lines_of(str(self.folder / _TRACKERS)))))
        return [
            limits.NOT_PROTECTED,
            *filter(None, [self.warning, trackers and f"Switched off: {trackers}."]),
        ]

    def limit_behind(self, failure: str) -> str | None:
        """Given an exception's text: why the overlay may be at fault, or None if the program is."""
        return limits.limit_behind(failure, self._tree, has_backstop=self._has_backstop)


@contextmanager
def scratch_overlay() -> Iterator[Overlay]:
    """An empty overlay, which is removed afterwards with all that was written to it."""
    if sys.platform == "win32":
        raise OverlayError("cannot protect your files on Windows. Use WSL, or `torchstray run`.")
    with ExitStack() as stack:
        try:
            folder = Path(tempfile.mkdtemp(prefix="stray-", dir=_temporary_folder())).resolve()
            stack.enter_context(removed_afterwards(folder))
            caches = [str(cache) for cache in real_caches() if _provide(cache, stack)]
            settings = {"caches": caches, "has_backstop": landlock.is_available()}
            (folder / _SETTINGS).write_text(json.dumps(settings))
            for name in (_SEARCHES, _TRACKERS):
                (folder / name).touch()
            for name in ("exchange", "tmp"):
                (folder / name).mkdir()
            Tree(str(folder), caches).create()
        except OSError as error:
            raise OverlayError(
                f"cannot make a scratch folder ({error}). Set TMPDIR to a folder that you can write to."
            ) from None
        yield Overlay.at(str(folder))


def is_in_overlay() -> bool:
    """Whether this process's writes are being sent to an overlay."""
    return os.open is not disk.open_descriptor


def _temporary_folder() -> str:
    """Sockets are made below it, and their paths have a limit. The usual one on macOS is too long."""
    folder = os.path.realpath(tempfile.gettempdir())
    is_too_long = disk.is_folder(folder) and len(os.fsencode(folder)) > _LONGEST_TEMPORARY_FOLDER
    return "/tmp" if is_too_long and os.access("/tmp", os.W_OK) else folder


def _provide(cache: Path, stack: ExitStack) -> bool:
    """The backstop can allow only a folder that exists. One that is made here goes if it stays empty."""
    with suppress(OSError):
        for folder in (*reversed(cache.parents), cache):
            if not folder.exists():
                folder.mkdir()
                stack.callback(_remove_if_empty, folder, os.getpid())
    return cache.is_dir()


def _remove_if_empty(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        with suppress(OSError):
            folder.rmdir()
