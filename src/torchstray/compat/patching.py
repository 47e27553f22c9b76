"""The one way in which torchstray changes another library, and changes it back."""

import threading
from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

_ABSENT = object()


@dataclass(frozen=True)
class Patch:
    """Put `value` in an attribute of a module or class, or in an item of a mapping."""

    target: Any
    name: str
    value: object
    reason: str


@dataclass(eq=False)
class _Applied:
    patch: Patch
    replaced: object


_lock = threading.RLock()
_applied: dict[tuple[int, str], list[_Applied]] = {}
"""The patches in force on each name of each target, oldest first."""


@contextmanager
def patched(patches: Iterable[Patch]) -> Iterator[None]:
    """Apply `patches` in order, and undo them afterwards, also if one of them fails.

    Threads may leave in any order: when the last patch of a name is undone, the name has its first value.
    """
    with ExitStack() as undo:
        for patch in patches:
            undo.callback(_undo, _apply(patch))
        yield


def _apply(patch: Patch) -> _Applied:
    # `vars` and not `getattr`: an inherited name must be deleted afterwards, not copied down.
    namespace = patch.target if isinstance(patch.target, MutableMapping) else vars(patch.target)
    with _lock:
        applied = _Applied(patch, namespace.get(patch.name, _ABSENT))
        _put(patch, patch.value)
        _applied.setdefault((id(patch.target), patch.name), []).append(applied)
    return applied


def _undo(applied: _Applied) -> None:
    key = id(applied.patch.target), applied.patch.name
    with _lock:
        layers = _applied[key]
        position = layers.index(applied)
        del layers[position]
        if position < len(layers):
            layers[position].replaced = applied.replaced
        else:
            _put(applied.patch, applied.replaced)
        if not layers:
            del _applied[key]


def _put(patch: Patch, value: object) -> None:
    if isinstance(patch.target, MutableMapping):
        if value is _ABSENT:
            patch.target.pop(patch.name, None)
        else:
            patch.target[patch.name] = value
    elif value is not _ABSENT:
        setattr(patch.target, patch.name, value)
    elif patch.name in vars(patch.target):
        delattr(patch.target, patch.name)
