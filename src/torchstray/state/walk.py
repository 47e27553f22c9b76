"""The one walk over what a module holds."""

from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from torchstray.state.boundaries import contains, drives_training, is_foreign
from torchstray.state.contents import ATOMS, Layout, registered_contents
from torchstray.state.ignoring import ignored_names
from torchstray.state.reference import Reference, ReferenceKind


def walk(root: object) -> Iterator[Reference]:
    """Every reference to a tensor or module in `root`, except ignored ones. See `Walk` for the order."""
    return (reference for reference in Walk(root) if not reference.ignored and is_state(reference.value))


def is_state(value: object) -> bool:
    # `isinstance` would read `__class__`, which a proxy can turn into a property.
    return issubclass(type(value), (Tensor, nn.Module))


def tensors_among(values: Iterable[object]) -> Iterator[Tensor]:
    """The tensors in a call's arguments or results. Far cheaper than a walk: it enters only sequences."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_among(value)


class Walk:
    """Every reference that `root` holds at any depth: containers, helpers and ignored ones too.

    An object that is held twice appears twice, and its contents once. All that is registered comes first,
    so the first path to a thing is its registered one if it has any. The walk is iterative, survives
    cycles, and runs no code of the user's. It does not enter the root's parents, nor what `boundaries` names.
    A reference below the root that `enters` refuses appears without its contents, and a registered
    thing whose id is in `omits` does not appear under its registered name.
    """

    def __init__(
        self, root: object, enters: Callable[[Reference], bool] | None = None, omits: Container[int] = ()
    ) -> None:
        self._omits = omits
        self._root = root
        self._enters = enters
        self._layouts: dict[type, Layout | None] = {type(root): Layout.of(type(root))}
        # The values keep what was entered alive, so that no id is used again.
        self._entered: dict[int, object] = {}
        self._pending: deque[Reference] = deque()
        self._postponed: deque[Reference] = deque()

    def __iter__(self) -> Iterator[Reference]:
        yield from self._enter(Reference(self._root))
        while self._pending or self._postponed:
            # Ignored things go last, so that they hide nothing that another path reaches.
            if self._pending:
                yield from self._unregistered_contents(self._pending.popleft())
            else:
                yield from self._enter(self._postponed.popleft())

    def layout(self, value: object) -> Layout | None:
        """None for an object that the walk does not enter."""
        kind = type(value)
        if kind not in self._layouts:
            self._layouts[kind] = None if kind in ATOMS or is_foreign(kind) else Layout.of(kind)
        return self._layouts[kind]

    def _enter(self, start: Reference) -> Iterator[Reference]:
        """Yield `start` and all that is registered below it, and queue the rest of their contents."""
        stack = [start]
        while stack:
            reference = stack.pop()
            yield reference
            value = reference.value
            if id(value) in self._entered:
                continue
            if self._enters is not None and reference.parent is not None and not self._enters(reference):
                continue
            self._entered[id(value)] = value
            self._pending.append(reference)
            if issubclass(type(value), nn.Module):
                marked = ignored_names(value)
                stack += [
                    Reference(
                        held, reference, slot, key, reference.registered, reference.ignored or key in marked
                    )
                    for slot, key, held in registered_contents(value)
                    if id(held) not in self._omits
                ][::-1]

    def _unregistered_contents(self, holder: Reference) -> Iterator[Reference]:
        layout = self.layout(holder.value)
        if layout is None:
            return
        marked = ignored_names(holder.value) if layout.is_module else ()
        for slot, key, held in layout.contents(holder.value):
            if not self._belongs(held) or (slot is ReferenceKind.MEMO and self._is_for_another_module(key)):
                continue
            reference = Reference(held, holder, slot, key, False, holder.ignored or key in marked)
            if reference.ignored and not holder.ignored:
                self._postponed.append(reference)
            else:
                yield from self._enter(reference)

    def _belongs(self, value: Any) -> bool:
        layout = self.layout(value)
        if layout is None:
            return False
        if id(value) in self._entered:
            return True
        if layout.is_module:
            return not contains(value, self._root)
        return not drives_training(layout.attributes(value))

    def _is_for_another_module(self, arguments: tuple[Any, ...]) -> bool:
        """A memoised method keeps the results of all instances of its class in one place."""
        return any(issubclass(type(item), nn.Module) and id(item) not in self._entered for item in arguments)
