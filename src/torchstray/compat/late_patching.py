"""Patches for a library that is too slow to import just in case the program uses it."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType

from torchstray.compat.imports import asked_first
from torchstray.compat.patching import Patch, patched

PatchesFor = Callable[[ModuleType], Iterable[Patch]]


@contextmanager
def patched_on_import(table: Mapping[str, PatchesFor]) -> Iterator[None]:
    """Patch each module of `table`: now if it has been imported, and otherwise as soon as it is."""
    with ExitStack() as undo:

        def apply(module: ModuleType) -> None:
            undo.enter_context(patched(list(table[module.__name__](module))))

        for name in table:
            if module := sys.modules.get(name):
                apply(module)
        finder = _Finder(table.keys(), apply)
        with asked_first(finder), closing(finder):
            yield


class _Finder:
    def __init__(self, names: Iterable[str], imported: Callable[[ModuleType], None]) -> None:
        self._names = set(names)
        self._imported = imported

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._names:
            return None
        # Another finder may want to hear of the same module.
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            if name in self._names:
                self._imported(module)

        # A module on the path gets a loader of its own, so no other module is affected.
        spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec

    def close(self) -> None:
        """A module that was found earlier may yet be executed."""
        self._names.clear()
