"""What the program would have done to the user's files."""

import stat
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from torchstray.overlay import disk
from torchstray.overlay.tree import Entry, Tree


class ChangeKind(StrEnum):
    CREATED = "created"
    REPLACED = "replaced"
    DELETED = "deleted"


@dataclass(frozen=True)
class Change:
    path: Path
    """A file or a link, or a folder that was deleted whole."""
    kind: ChangeKind
    size: int
    """In bytes, as written to the overlay."""


def changes_in(tree: Tree, folder: Entry, since_ns: int) -> Iterator[Change]:
    """A real file that is newer than `since_ns` was not deleted: it came after its folder was copied."""
    is_own = tree.is_own(folder)
    if disk.is_folder(real := folder.path or "/") and disk.can_list(real):
        for name in sorted(set(disk.listdir(real)) - set(tree.names(folder))):
            if (old := disk.status(path := f"{folder.path}/{name}")) and old.st_ctime_ns <= since_ns:
                yield Change(Path(path), ChangeKind.DELETED, 0)
    for entry in tree.own_entries(folder) if is_own else (tree.child(folder, n) for n in tree.names(folder)):
        if entry.stored == entry.path or not (new := disk.status(entry.stored)):
            continue
        if stat.S_ISDIR(new.st_mode):
            yield from changes_in(tree, entry, since_ns)
        elif not (old := disk.status(entry.path)):
            yield Change(Path(entry.path), ChangeKind.CREATED, new.st_size)
        elif target := disk.link_target(entry.stored):
            if tree.shown(target) != disk.link_target(entry.path):
                yield Change(Path(entry.path), ChangeKind.REPLACED, 0)
        elif (old.st_size, old.st_mtime_ns) != (new.st_size, new.st_mtime_ns):
            yield Change(Path(entry.path), ChangeKind.REPLACED, new.st_size)
