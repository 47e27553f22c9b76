"""Taking the place of a built-in function or of a class, under each of its names."""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

from torchstray.compat.classes import constructed_by
from torchstray.compat.patching import Patch
from torchstray.overlay import disk

_CAN_BE_A_BASE = 1 << 10


class Redirected:
    """Calls `replacement`, and otherwise behaves as `original`.

    A plain function would not: it binds `self` when stored in a class.
    """

    def __init__(self, original: Any, replacement: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original, updated=())
        self._original = original
        self._replacement = replacement

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._replacement(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __repr__(self) -> str:
        return repr(self._original)

    def __reduce__(self) -> str:
        return str(self._original.__qualname__)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self._original)


def redirected_to(replacement: Callable[..., Any], original: Any) -> Any:
    """A class stays a class if it can have a subclass, since code registers it and derives from it."""
    is_base = isinstance(original, type) and original.__flags__ & _CAN_BE_A_BASE
    return (constructed_by if is_base else Redirected)(original, replacement)


def everywhere(replacements: Mapping[int, object], reason: str, package: str = "") -> Iterator[Patch]:
    """Patch each name that a module of `package` has for an object, as `tokenize` has one for `open`.

    The keys of `replacements` are the objects' ids.
    """
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith(package) and issubclass(type(module), ModuleType) and module is not disk:
            # Not `vars`, which would wake a module that loads lazily.
            for name, value in list(object.__getattribute__(module, "__dict__").items()):
                if id(value) in replacements:
                    yield Patch(module, name, replacements[id(value)], reason)
