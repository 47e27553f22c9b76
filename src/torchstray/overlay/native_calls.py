"""Libraries that open files from C++ or Rust, and so must be handed the path in the overlay."""

import functools
import inspect
import os
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any
from urllib.parse import quote, unquote

from torchstray.compat.late_patching import PatchesFor
from torchstray.compat.patching import Patch
from torchstray.overlay import disk
from torchstray.overlay.native_libraries import ADD, NATIVE_CALLS, READ, UPDATE, Access, Mode, NativeCall
from torchstray.overlay.redirected import everywhere, redirected_to
from torchstray.overlay.searches import SearchLog
from torchstray.overlay.tree import Entry, Tree

_REASON = "It opens the file from native code."
_LARGE = 64 * 2**20


class NativeCalls:
    def __init__(self, tree: Tree, searches: SearchLog) -> None:
        self._tree = tree
        self._searches = searches

    def late_patches(self) -> dict[str, PatchesFor]:
        table: dict[str, PatchesFor] = {
            name: functools.partial(self._patches, calls) for name, calls in NATIVE_CALLS.items()
        }
        return table | {"numpy": self._memory_maps}

    def _memory_maps(self, numpy: ModuleType) -> Iterator[Patch]:
        """A data set that is too large to copy is often mapped for writing, as that is the default."""
        original = numpy.memmap.__new__

        def new(
            kind: type, filename: Any, dtype: Any = "uint8", mode: str = "r+", *args: Any, **kwargs: Any
        ) -> Any:
            if mode in ("r+", "readwrite") and isinstance(filename, str | os.PathLike):
                entry = self._tree.find(os.fsdecode(filename))
                if _is_large(entry) and not (self._tree.is_own(entry) or self._tree.is_real(entry)):
                    mode = "c"
            return original(kind, filename, dtype, mode, *args, **kwargs)

        yield Patch(numpy.memmap, "__new__", staticmethod(new), "Copying on write keeps changes in memory.")

    def _patches(self, calls: tuple[NativeCall, ...], module: ModuleType) -> Iterator[Patch]:
        """A name that this version of the library lacks is left out."""
        for call in calls:
            *owners, name = call.name.split(".")
            owner: Any = module
            for each in owners:
                owner = getattr(owner, each, None)
            if original := getattr(owner, name, None):
                replacement = self._redirected(call, original)
                stored = inspect.getattr_static(owner, name, None)
                if isinstance(stored, staticmethod) or not hasattr(type(stored), "__get__"):
                    replacement = redirected_to(replacement, original)
                if owner is module:
                    package = module.__name__.partition(".")[0]
                    yield from everywhere({id(original): replacement}, _REASON, package)
                else:
                    yield Patch(owner, name, replacement, _REASON)

    def _redirected(self, call: NativeCall, original: Any) -> Callable[..., Any]:
        @functools.wraps(original, updated=())
        def redirected(*args: Any, **kwargs: Any) -> Any:
            access = call.access.access(args, kwargs) if isinstance(call.access, Mode) else call.access
            if access is READ and "readonly" in kwargs:
                kwargs["lock"] = False  # LMDB's readers would write to its lock file.
            if len(args) > (at := call.position):
                args = (*args[:at], self._argument(args[at], access), *args[at + 1 :])
            elif call.keyword in kwargs:
                kwargs[call.keyword] = self._argument(kwargs[call.keyword], access)
            return original(*args, **kwargs)

        return redirected

    def _argument(self, given: Any, access: Access) -> Any:
        if isinstance(given, list):
            return [self._argument(each, access) for each in given]
        if not isinstance(given, str | bytes | os.PathLike):
            return given
        text = os.fsdecode(given)
        if text.startswith("file:"):
            path, mark, query = text.removeprefix("file:").removeprefix("//").partition("?")
            if "mode=memory" in query or not path.strip(":") or path == ":memory:":
                return given
            path = self._argument(unquote(path), READ if "mode=ro" in query else access)
            return f"file:{quote(path)}{mark}{query}"
        if text in ("", ":memory:") or "://" in text:
            return given
        return self._path(self._tree.find(text), text, access) or given

    def _path(self, entry: Entry, given: str, access: Access) -> str | None:
        """None where the path that was given will do."""
        tree = self._tree
        if access is READ and not disk.status(entry.stored):
            self._searches.missed(entry)
            return entry.stored if disk.status(given) else None
        if tree.is_real(entry):
            return entry.stored
        if access is READ:
            if not tree.is_own(entry) and disk.is_same(given, entry.stored):
                return None
            return tree.complete_below(entry) if disk.is_folder(entry.stored) else tree.exposed(entry)
        if entry.parent and not disk.is_folder(entry.parent.stored):
            # The library reports the missing folder in its own way, or makes it.
            return tree.place(_first_missing(entry)) + entry.path.removeprefix(_first_missing(entry).path)
        if disk.is_folder(entry.stored):
            return self._with_small_files(entry) if access is ADD else tree.writable_below(entry)
        if access is UPDATE and disk.status((journal := tree.find(f"{entry.path}-wal")).stored):
            tree.writable(journal)  # SQLite keeps the latest rows there.
        return tree.writable(entry, keep=access is UPDATE)

    def _with_small_files(self, folder: Entry) -> str:
        folder = folder._replace(stored=self._tree.complete(folder))
        for entry in self._tree.own_entries(folder):
            if disk.is_file(entry.stored) and not _is_large(entry):
                self._tree.writable(entry)
        return folder.stored


def _is_large(entry: Entry) -> bool:
    return (found := disk.status(entry.stored)) is not None and found.st_size > _LARGE


def _first_missing(entry: Entry) -> Entry:
    while entry.parent and not disk.status(entry.parent.stored):
        entry = entry.parent
    return entry
