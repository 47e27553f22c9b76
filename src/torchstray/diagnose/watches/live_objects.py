"""The modules and optimizers that are alive, and the lines that made them. It keeps none of them alive."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from torchstray.analysis.model_index import ModelIndex
from torchstray.analysis.stack import frames, receiver_of, user_location
from torchstray.compat.frames import is_internal
from torchstray.compat.modules import own_children
from torchstray.diagnose.dispatch import Watch
from torchstray.report.finding import Location

T = TypeVar("T")


@dataclass(frozen=True)
class _Entry(Generic[T]):
    reference: weakref.ref[T]
    site: Location | None


class WeakRegistry(Generic[T]):
    """By identity, since a module may define `__eq__` and so have no hash."""

    def __init__(self) -> None:
        self._entries: dict[int, _Entry[T]] = {}

    def add(self, value: T, site: Location | None) -> None:
        key, entries = id(value), self._entries
        if key not in entries:
            entries[key] = _Entry(weakref.ref(value, lambda _: entries.pop(key, None)), site)

    def site_of(self, value: object) -> Location | None:
        entry = self._entries.get(id(value))
        return entry.site if entry else None

    def __contains__(self, value: object) -> bool:
        return id(value) in self._entries

    def __iter__(self) -> Iterator[T]:
        """Oldest first."""
        return (value for entry in self._entries.copy().values() if (value := entry.reference()) is not None)


class LiveObjects(Watch):
    def __init__(self) -> None:
        self.modules: WeakRegistry[nn.Module] = WeakRegistry()
        self.optimizers: WeakRegistry[Optimizer] = WeakRegistry()

    def on_construct(self, new: nn.Module | Optimizer) -> None:
        registry: WeakRegistry[Any] = self.modules if isinstance(new, nn.Module) else self.optimizers
        registry.add(new, _construction_site(new))

    def models(self) -> list[ModelIndex]:
        """Each module that no other holds, registered or not."""
        modules = list(self.modules)
        children = {id(child) for module in modules for child in own_children(module).values()}
        held: set[int] = set()
        indexes = []
        for module in modules:
            if id(module) not in children and id(module) not in held:
                indexes.append(index := ModelIndex(module))
                others = [*index.modules, *index.ignored]
                held.update(id(reference.value) for reference in others if reference.value is not module)
        return [index for index in indexes if id(index.root) not in held]

    def optimized(self) -> dict[int, Optimizer]:
        """The optimizer that holds each tensor, by the tensor's id."""
        return {id(tensor): optimizer for optimizer in self.optimizers for tensor in tensors_in(optimizer)}


def tensors_in(optimizer: Optimizer) -> list[Tensor]:
    return [tensor for group in vars(optimizer).get("param_groups", ()) for tensor in group["params"]]


def _construction_site(new: object) -> Location | None:
    """The line that called the class, not a `super().__init__()` on the way."""
    return user_location(
        frame
        for frame in frames()
        if not is_internal(frame.f_code.co_filename)
        and (frame.f_code.co_name not in ("__init__", "__post_init__") or receiver_of(frame) is not new)
    )
