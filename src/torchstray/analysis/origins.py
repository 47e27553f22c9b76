"""The line that put a thing where a model holds it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor, nn

from torchstray.analysis.classes import ClassSource, Store, source_of
from torchstray.analysis.source import first_assignment, spans
from torchstray.analysis.stack import is_installed
from torchstray.compat.frames import is_internal
from torchstray.compat.scripting import class_behind
from torchstray.report.finding import Location
from torchstray.rules.names import MOVES
from torchstray.state.reference import REGISTERED_SLOTS, Reference, ReferenceKind
from torchstray.state.tags import site_of

_UNNAMED_SLOTS = frozenset(
    {ReferenceKind.ITEM, ReferenceKind.ELEMENT, ReferenceKind.CELL, ReferenceKind.MEMO}
)
_LONGEST_CHAIN = 4


@dataclass(frozen=True)
class Origin:
    location: Location | None
    store: Store | None = None
    is_cache: bool = False
    """Only a call of the model fills it."""
    is_updated: bool = False
    """A call of the model sets it anew."""
    is_own: bool = False
    """The store is in the class of the module that holds it, and names it directly."""

    @property
    def is_from_init(self) -> bool:
        return self.store is not None and self.store.method == "__init__" and not self.store.is_placeholder

    @property
    def in_library(self) -> bool:
        return self.location is not None and is_installed(self.location.file)


class Origins:
    """Finds origins, and reads each class once however many instances a model has."""

    def __init__(self) -> None:
        self._sources: dict[type, ClassSource] = {}
        self._stores: dict[tuple[type, tuple[str, ...]], list[Store]] = {}

    def source_of(self, value: object) -> ClassSource:
        kind = class_behind(value)
        if kind not in self._sources:
            self._sources[kind] = source_of(kind)
        return self._sources[kind]

    def of(self, reference: Reference, made: Tensor | None = None) -> Origin:
        """The nearest store in the user's code, else in a library, else the line that `made` came from."""
        site = site_of(made) if made is not None else None
        in_library = None
        for holder, stores in self.stores_above(reference):
            origin = self._choose(holder, stores, site, holder.value is reference.owner)
            if not origin.in_library:
                return origin
            in_library = in_library or origin
            if isinstance(holder.value, nn.Module) and not reference.registered:
                break  # It is that library's stray, wherever the user put the module.
        if in_library is None or (
            reference.registered and in_library.location and is_internal(in_library.location.file)
        ):
            return Origin(site or self._set_from_outside(reference))
        return in_library

    def _set_from_outside(self, reference: Reference) -> Location | None:
        """A line such as `model.mean = ...`, in the file of a class above it."""
        if reference.attribute.slot is not ReferenceKind.ATTRIBUTE:
            return None
        target = rf"(?!self\.\w+$).+\.{re.escape(str(reference.attribute.key))}"
        classes = (self.source_of(step.value) for step in reference.attribute.lineage())
        files = dict.fromkeys(location.file for each in classes for location, _ in each.methods.values())
        lines = (first_assignment(target, file) for file in files if not is_installed(file))
        return next(filter(None, lines), None)

    def stores_above(self, reference: Reference) -> Iterator[tuple[Reference, list[Store]]]:
        """For each object on the way to `reference`, nearest first, its statements that lead there."""
        names: tuple[str, ...] = ()
        exact = False
        for step in reference.lineage():
            holder = step.parent
            if holder is None or step.slot in _UNNAMED_SLOTS or str(step.key).isdigit():
                continue
            names = (str(step.key), *names[:_LONGEST_CHAIN])
            key = (class_behind(holder.value), names)
            if key not in self._stores:
                self._stores[key] = [s for s in self.source_of(holder.value).stores if s.leads_to(names)]
            stores = [store for store in self._stores[key] if not exact or len(store.chain) == len(names)]
            if stores:
                yield holder, stores
            elif step is reference.attribute and step.slot not in REGISTERED_SLOTS:
                exact = True  # Code outside the class set it, and the line that made the module is not it.

    def _choose(
        self, holder: Reference, stores: list[Store], site: Location | None, is_owner: bool
    ) -> Origin:
        computing = self.source_of(holder.value).computing
        longest = max(len(store.chain) for store in stores)
        stores = [store for store in stores if len(store.chain) == longest]
        real = [store for store in stores if not store.is_placeholder]
        during_calls = [store for store in real if store.method in computing]
        is_cache = bool(real) and during_calls == real
        if not real and site is not None:
            return Origin(site, stores[0], is_own=is_owner and longest == 1)

        def preference(store: Store) -> tuple[bool, ...]:
            made_here = (
                site is not None and site.file == store.location.file and spans(store.statement, site.line)
            )
            return (
                not any(".+" in pattern for pattern in store.chain),
                store.method not in (*MOVES, "_apply"),
                is_cache or store not in during_calls,
                not store.fills or is_cache,
                not store.is_placeholder,
                made_here,
            )

        store = max(stores, key=preference)
        return Origin(store.location, store, is_cache, bool(during_calls), is_owner and longest == 1)
