"""Where the program looked for a file, found none, and later wrote one: a real job would resume from it."""

import json
import linecache
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from types import FrameType

from torchstray.overlay import disk
from torchstray.overlay.tree import Entry, Tree

_NOT_SEARCHING = {"shutil", "tempfile", "importlib", "linecache", "filelock", "logging", "zipimport"}
_NOT_SEARCHING_FUNCTIONS = {"makedirs", "mkdir", "realpath", "_joinrealpath", "resolve", "touch"}
_PASSING_ON = {*sys.stdlib_module_names, "fsspec"}
_GUARD_LINES = 3
"""`if not exists(folder): makedirs(folder)` is no search. This is how far apart its two calls may be."""
_MOST_NAMES = 1000


@dataclass(frozen=True)
class Search:
    path: Path
    """What was missing, or the folder that was listed."""
    file: str
    line: int
    """The code that looked. It may be a library's."""
    written: tuple[Path, ...]
    """What it would find now."""


class SearchLog:
    """Kept in a file, for all the processes of a launch."""

    def __init__(self, tree: Tree, file: str) -> None:
        self._tree = tree
        self._file = file
        self._seen: set[tuple[object, ...]] = set()

    def missed(self, entry: Entry) -> None:
        self._record("missed", entry)

    def listed(self, folder: Entry, names: Sequence[str]) -> None:
        self._record("listed", folder, names[:_MOST_NAMES])

    def created(self, folder: Entry) -> None:
        self._record("created", folder)

    def _record(self, event: str, entry: Entry, names: Sequence[str] = ()) -> None:
        if self._tree.is_real(entry) or not (caller := _caller(is_search=event != "created")):
            return
        if (key := (event, entry.path, *caller)) not in self._seen:
            self._seen.add(key)
            if disk.status(self._file):  # A process may outlive the overlay.
                disk.append_line(self._file, json.dumps([*key, sorted(set(map(_shape, names)))]))

    def answered_by(self, written: Sequence[Path]) -> Iterator[Search]:
        events = [json.loads(line) for line in disk.lines_of(self._file)]
        guards = {
            (path, file, line - distance)
            for event, path, file, line, *_ in events
            if event == "created"
            for distance in range(_GUARD_LINES + 1)
            if " not " in linecache.getline(file, line - distance)
        }
        below: dict[str, list[Path]] = {}
        for each in written:
            for folder in (each, *each.parents):
                below.setdefault(str(folder), []).append(each)
        asked = set()
        for event, path, file, line, pattern, shapes in events:
            if event == "created" or (path, file, line) in guards or (path, file, line, pattern) in asked:
                continue
            asked.add((path, file, line, pattern))
            place = self._reached_by(path)
            if found := tuple(_new_to(Path(place), below.get(place, ()), pattern, shapes)):
                yield Search(Path(path), file, line, found)

    def _reached_by(self, path: str) -> str:
        """By now it may lead through a link, such as `latest`."""
        try:
            return self._tree.find(path).path
        except OSError:
            return path


def _new_to(place: Path, written: Iterable[Path], pattern: str, shapes: list[str]) -> Iterator[Path]:
    """A listing that showed `step-100.pt` did not miss `step-200.pt`: it rotates checkpoints, or resumed."""
    for path in written:
        parts = path.relative_to(place).parts
        if not parts or (_shape(parts[0]) not in shapes and any(fnmatch(part, pattern) for part in parts)):
            yield path


def _shape(name: str) -> str:
    return re.sub(r"\d+", "0", name)


def _caller(*, is_search: bool) -> tuple[str, int, str] | None:
    """The file and line that asked, and the names that it wants. None if it only prepares a write."""
    pattern = "*"
    frame: FrameType | None = sys._getframe(1)
    while frame:
        module = str(frame.f_globals.get("__name__"))
        package = module.partition(".")[0]
        if is_search and (package in _NOT_SEARCHING or package.startswith("_frozen_importlib")):
            return None
        if package not in _PASSING_ON and not module.startswith("torchstray.overlay."):
            return None if package == "torchstray" else (frame.f_code.co_filename, frame.f_lineno, pattern)
        if is_search and frame.f_code.co_name in _NOT_SEARCHING_FUNCTIONS:
            return None
        if frame.f_code.co_name in ("glob", "rglob", "_iglob"):
            given = frame.f_locals.get("pattern") or frame.f_locals.get("pathname") or "*"
            pattern = os.path.basename(os.fsdecode(given)) or "*"
        frame = frame.f_back
    return None
