"""Overriding a method on one instance.

The module keeps its class, so `type(layer) is nn.Linear` holds and no other instance is affected. The
override refers to its module weakly, so the module is in no cycle.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from torchstray.mend import stored
from torchstray.state.boundaries import Bookkeeping


class Override(Bookkeeping):
    """Lives in the module's `__dict__` under `name`, where Python finds it before the class's method."""

    def __init__(self, module: nn.Module, name: str, function: Callable[..., Any]) -> None:
        self.name = name
        self.function = function
        # torch calls a private method through `self`, so only a public one can outlive its module.
        self._orphaned = None if name.startswith("_") else _OrphanedState(module)
        self.module = weakref.ref(module, self._orphaned.take_attributes if self._orphaned else None)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self._living_module(), *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return stored.recipe("method", self._living_module(), self.name)

    def _living_module(self) -> nn.Module:
        module = self.module()
        if module is None and self._orphaned is not None:
            module = self._orphaned.rebuild_module()
        if module is None:
            raise ReferenceError(
                f"`{self.name}` belongs to a repaired module that no longer exists. If this module was made "
                "from that one's `__dict__`, call torchstray.repair on it."
            )
        return module


class _Attributes(dict[str, Any]):
    """A module's `__dict__` that can be referred to weakly."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


class _OrphanedState:
    """In `Model().train()`, Python frees the module between looking the override up and calling it.

    A dying object's weak references are told before its `__dict__` is cleared. This object then takes the
    attributes. It usually dies a moment later, with its override; if that is called instead, a new module of
    the same class gets them.
    """

    def __init__(self, module: nn.Module) -> None:
        if type(vars(module)) is not _Attributes:
            object.__setattr__(module, "__dict__", _Attributes(vars(module)))
        self._kind = type(module)
        self._attributes = weakref.ref(vars(module))
        self._remains: dict[str, Any] = {}
        self._functions: dict[str, Callable[..., Any]] = {}
        self._rebuilt: nn.Module | None = None

    def take_attributes(self, _reference: object) -> None:
        for name, held in (self._attributes() or {}).items():
            if type(held) is Override:
                self._functions[name] = held.function
            else:
                self._remains[name] = held

    def rebuild_module(self) -> nn.Module | None:
        if self._rebuilt is None and self._remains:
            self._rebuilt = module = object.__new__(self._kind)
            overrides = {name: Override(module, name, function) for name, function in self._functions.items()}
            vars(module).update(self._remains, **overrides)
            self._remains.clear()
        return self._rebuilt


def overrides_in(module: nn.Module) -> dict[str, Override]:
    return {name: held for name, held in vars(module).items() if type(held) is Override}


@contextmanager
def set_aside(module: nn.Module, names: list[str]) -> Iterator[None]:
    """Let the module show its class's own methods for a while."""
    removed = {name: vars(module).pop(name) for name in names}
    try:
        yield
    finally:
        vars(module).update(removed)
