"""The files as the program sees them: its own writes, on top of the real disk.

A path that the program changed is kept under `upper`, at the same path. A folder there is of two kinds:

- A *partial* folder has a hidden link to a real folder, whose entries show wherever it has none of its own.
- A *complete* folder has no such link. Each real entry in it is a *placeholder*, a link to the real one.

A folder is made complete when a real entry must vanish from it. Deleting and renaming then act on the
placeholder, and copy nothing. All of this is on disk, so every process and every launch sees the same.
"""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from torchstray.overlay import disk

KERNEL_FOLDERS = ("/dev", "/proc", "/sys")
NO_ROOM = "torchstray has no room for its own copy of this file"
_LOWER = ".torchstray-lower"
_MOST_LINKS = 40


class Entry(NamedTuple):
    path: str
    """As the program knows it: absolute, with links followed. The root is the empty string."""
    stored: str
    """Where it is on the disk. Nothing need be there."""
    parent: "Entry | None"

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


class _Untouched(NamedTuple):
    """A real folder that need not be walked to again. Imports and data sets ask for very many paths."""

    folder: Entry
    fork: Entry
    """The last folder on the way to it that is in the overlay."""
    copy: str
    """Where the next one would be, if it were too."""

    @classmethod
    def at(cls, folder: Entry) -> "_Untouched":
        top = folder
        while top.parent and top.parent.stored == top.parent.path:
            top = top.parent
        assert top.parent is not None
        return cls(folder, top.parent, f"{top.parent.stored}/{top.name}")

    def is_current(self) -> bool:
        lower = disk.link_target(f"{self.fork.stored}/{_LOWER}")
        return lower == (self.fork.path or "/") and not disk.access(self.copy, os.F_OK, follow_symlinks=False)


class Tree:
    def __init__(self, scratch: str, real_folders: Iterable[str]) -> None:
        """Writes to `real_folders`, and to `scratch` itself, are not redirected."""
        self.upper = f"{scratch}/files"
        self._scratch = scratch
        self._placeholder = f"{scratch}/disk"
        self._real = {scratch, *real_folders, *KERNEL_FOLDERS}
        self._real_prefixes = tuple(f"{folder}/" for folder in self._real)
        self.root = Entry("", self.upper, None)
        self._untouched: dict[str, _Untouched] = {}

    def create(self) -> None:
        disk.mkdir(self.upper)
        disk.symlink("/", f"{self.upper}/{_LOWER}")
        disk.symlink("/", self._placeholder)

    def find(self, path: str, *, follow: bool = True) -> Entry:
        """Walk `path` as the kernel would. `follow` says what to do with a link at its end."""
        path = path if path.startswith("/") else f"{disk.getcwd()}/{path}"
        folder, _, name = path.rpartition("/")
        if (known := self._untouched.get(folder)) and known.is_current():
            return self._walk(known.folder, name, follow)
        entry = self._walk(self.root, path, follow)
        if (parent := entry.parent) and parent.path == parent.stored == folder and not self.is_real(parent):
            self._untouched[folder] = _Untouched.at(parent)
        return entry

    def _walk(self, entry: Entry, path: str, follow: bool) -> Entry:
        names, links = path.split("/")[::-1], 0
        while names:
            name = names.pop()
            if name == ".." and disk.is_folder(entry.stored):
                entry = entry.parent or entry
            elif name not in ("", "."):
                child, target = self._step(entry, name)
                if child.path in KERNEL_FOLDERS:  # Their links, such as /dev/stdout, are not paths.
                    whole = "/".join([child.path, *reversed(names)])
                    return Entry(whole, whole, entry)
                if target is None or not (follow or any(names)):
                    entry = child
                    continue
                if (links := links + 1) > _MOST_LINKS:
                    raise error(errno.ELOOP, path)
                names += reversed(target.split("/"))
                entry = self.root if target.startswith("/") else entry
        return entry

    def child(self, folder: Entry, name: str) -> Entry:
        return self._step(folder, name)[0]

    def _step(self, folder: Entry, name: str) -> tuple[Entry, str | None]:
        """The entry `name` of `folder`, and its target if it is a link."""
        path = f"{folder.path}/{name}"
        if path == self.upper:  # Native code and other programs are given such paths, and hand them back.
            return self.root, None
        stored = path if path in self._real else f"{folder.stored}/{name}"
        target = disk.link_target(stored)
        if stored.startswith(self.upper):
            if target is None and (lower := self._lower(folder)) and not disk.status(stored):
                stored = f"{lower.rstrip('/')}/{name}"
                target = disk.link_target(stored)
            elif target and target.startswith(f"{self._placeholder}/"):
                stored = target.removeprefix(self._placeholder)
                target = disk.link_target(stored)
        return Entry(path, stored, folder), target

    def _lower(self, folder: Entry) -> str | None:
        return disk.link_target(f"{folder.stored}/{_LOWER}")

    def is_real(self, entry: Entry) -> bool:
        """Whether writes to it go to the disk."""
        return f"{entry.path}/".startswith(self._real_prefixes)

    def is_own(self, entry: Entry) -> bool:
        """Whether it is kept in the overlay, and not on the user's disk."""
        return entry.stored.startswith(self.upper)

    def shown(self, path: str) -> str:
        """A path that may lead into the overlay, as the program knows it."""
        return path.removeprefix(self.upper) or "/"

    def names(self, folder: Entry) -> list[str]:
        names = disk.listdir(folder.stored)
        if self.is_own(folder) and (lower := self._lower(folder)):
            names = list(dict.fromkeys([*disk.listdir(lower), *names]))
            names.remove(_LOWER)
        return names

    def own_entries(self, folder: Entry) -> list[Entry]:
        """Of a folder in the overlay: what is stored in it, placeholders included."""
        return [self.child(folder, name) for name in sorted(disk.listdir(folder.stored)) if name != _LOWER]

    def place(self, entry: Entry) -> str:
        """Where to create `entry`, or to replace it."""
        if self.is_real(entry):
            return entry.stored
        if entry.parent:
            self._own_folder(entry.parent)
        return self.upper + entry.path

    def writable(self, entry: Entry, *, keep: bool = True) -> str:
        """Where to change `entry`. A real file is copied there first, or without `keep` made empty."""
        if self.is_real(entry) or self.is_own(entry):
            return entry.stored
        if disk.is_folder(entry.stored):
            return self._own_folder(entry)
        target = disk.link_target(entry.stored)
        if not (target or disk.is_file(entry.stored)):  # It is missing, or a pipe or the like.
            return entry.stored if disk.status(entry.stored) else self.place(entry)
        place = self.place(entry)
        with self._draft() as draft:
            if not disk.is_file(place):
                if target:
                    disk.symlink(target, draft)
                elif keep:
                    self._copy(entry, draft)
                else:
                    disk.open_file(draft, "wb").close()
                disk.rename(draft, place)
        return place

    def _copy(self, entry: Entry, target: str) -> None:
        room = os.statvfs(self._scratch)
        if disk.stat(entry.stored).st_blocks * 512 > room.f_bavail * room.f_frsize / 2:
            raise OSError(errno.ENOSPC, NO_ROOM, entry.path)
        disk.copy(entry.stored, target)

    def exposed(self, entry: Entry) -> str:
        """A path in the overlay at which code that knows nothing of it finds `entry`, if there is one."""
        if self.is_real(entry):
            return entry.stored
        if disk.is_folder(entry.stored):
            return self.complete(entry)
        place = self.place(entry)
        if disk.status(entry.stored) and not disk.status(place):
            self._hold_place(entry.stored, place)
        return place

    def removable(self, entry: Entry) -> str:
        """A path that can be deleted or renamed, with no real entry showing through afterwards."""
        if self.is_real(entry) or entry.parent is None:
            return entry.stored
        disk.lstat(entry.stored)
        place = self.place(entry)
        lower = disk.link_target(f"{self.upper}{entry.parent.path}/{_LOWER}")
        if lower and disk.status(f"{lower}/{entry.name}"):
            self.complete(entry.parent)
        return self._own_folder(entry) if disk.is_folder(entry.stored) else place

    def complete(self, folder: Entry) -> str:
        place = self._own_folder(folder)
        if disk.link_target(f"{place}/{_LOWER}"):
            with self._draft():
                if lower := disk.link_target(f"{place}/{_LOWER}"):
                    for name in disk.listdir(lower):
                        self._hold_place(f"{lower.rstrip('/')}/{name}", f"{place}/{name}")
                    disk.unlink(f"{place}/{_LOWER}")
        return place

    def complete_below(self, folder: Entry) -> str:
        """Complete `folder`, and each folder of the overlay in it, so that native code sees all they hold."""
        place = self.complete(folder)
        for entry in self.own_entries(folder._replace(stored=place)):
            if self.is_own(entry) and disk.is_folder(entry.stored):
                self.complete_below(entry)
        return place

    def writable_below(self, entry: Entry) -> str:
        """Where to change `entry` and all that is in it. Every real file in it is copied."""
        if self.is_real(entry) or not disk.is_folder(entry.stored):
            return self.writable(entry)
        folder = entry._replace(stored=self.complete(entry))
        for each in self.own_entries(folder):
            self.writable_below(each)
        return folder.stored

    def link_within(self, link: Entry, target: Entry) -> None:
        """Point `link` at the overlay's `target`, where the kernel would follow it out to the real disk."""
        if self.is_real(link) or self.is_real(target):
            return
        place = self.place(link)
        if (disk.link_target(place) or "/").startswith("/"):
            text = disk.readlink(link.stored)
            with self._draft() as draft:
                disk.symlink(self.upper + self.shown(text) if text.startswith("/") else text, draft)
                disk.rename(draft, place)

    def _hold_place(self, real: str, place: str) -> None:
        with suppress(FileExistsError):
            disk.symlink(self._placeholder + real, place)

    def _own_folder(self, folder: Entry) -> str:
        place = self.upper + folder.path
        if folder.parent is None or (self.is_own(folder) and disk.is_folder(place)):
            return place
        if not disk.is_folder(folder.stored):
            raise error(errno.ENOTDIR if disk.status(folder.stored) else errno.ENOENT, folder.path)
        self._own_folder(folder.parent)
        with self._draft() as draft:
            if not disk.is_folder(place):
                disk.mkdir(draft)
                disk.symlink(folder.stored, f"{draft}/{_LOWER}")
                if disk.status(place):
                    disk.unlink(place)
                disk.rename(draft, place)
        return place

    @contextmanager
    def _draft(self) -> Iterator[str]:
        """A path at which to prepare an entry, while no other process or thread does."""
        with disk.locked(f"{self._scratch}/lock"):
            yield f"{self._scratch}/draft-{os.urandom(4).hex()}"


def error(number: int, path: object) -> OSError:
    return OSError(number, os.strerror(number), path)
