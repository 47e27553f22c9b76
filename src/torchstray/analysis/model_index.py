"""One walk over a model, indexed for the questions that diagnosis asks."""

import inspect
import itertools
from collections.abc import Iterator
from functools import cached_property
from types import CodeType, FunctionType

from torch import Tensor, UntypedStorage, nn

from torchstray.analysis.origins import Origins
from torchstray.analysis.sharing import overlap
from torchstray.compat.modules import is_refreshed_by_torch
from torchstray.compat.storage import memory_of
from torchstray.state.reference import Reference, ReferenceKind
from torchstray.state.walk import Walk, is_state


class ModelIndex:
    """A model's tensors and modules, by path and by memory. It keeps them alive, so drop it soon."""

    def __init__(self, root: object) -> None:
        self.root = root
        self.origins = Origins()
        self.tensors: list[Reference] = []
        self.modules: list[Reference] = []
        self.ignored: list[Reference] = []
        for reference in Walk(root):
            if not is_state(reference.value):
                continue
            if reference.ignored or (not reference.registered and _is_scratch(reference)):
                self.ignored.append(reference)
            else:
                (self.tensors if issubclass(type(reference.value), Tensor) else self.modules).append(
                    reference
                )

    @property
    def name(self) -> str:
        return type(self.root).__name__

    @cached_property
    def registered(self) -> list[Reference]:
        return [reference for reference in self.tensors if reference.registered]

    @cached_property
    def trained(self) -> frozenset[int]:
        """The ids of what `parameters()` gives an optimizer, which an override can widen."""
        ids = {id(each.value) for each in self.registered if each.slot is ReferenceKind.PARAMETER}
        kinds = {type(each.value) for each in self.modules if each.registered}
        if names := {name for kind in kinds for name in _names_in_parameters_override(kind)}:
            lists_all = not names.isdisjoint(("vars", "dir", "__dict__"))
            for each in self.tensors:
                if not each.registered and (lists_all or each.attribute.key in names):
                    ids.add(id(each.value))
        return frozenset(ids)

    @cached_property
    def by_path(self) -> dict[str, Reference]:
        return {reference.path: reference for reference in self.tensors}

    @cached_property
    def _by_memory(self) -> dict[int, list[Reference]]:
        found: dict[int, list[Reference]] = {}
        for reference in self.tensors:
            found.setdefault(id(memory_of(reference.value)), []).append(reference)
        return found

    def references_to(self, memory: UntypedStorage | Tensor) -> list[Reference]:
        """The references to any part of this memory, the registered ones first."""
        return self._by_memory.get(id(memory), [])

    def ignores(self, memory: UntypedStorage | Tensor) -> bool:
        tensors = (reference.value for reference in self.ignored if isinstance(reference.value, Tensor))
        return any(memory_of(tensor) is memory for tensor in tensors)

    def registered_alias_of(self, tensor: Tensor) -> Reference | None:
        """A registered tensor with the same data."""
        registered = itertools.takewhile(
            lambda other: other.registered, self.references_to(memory_of(tensor))
        )
        return next((other for other in registered if overlap(other.value, tensor)), None)

    def ties(self) -> Iterator[tuple[Reference, Reference]]:
        """Pairs of registered tensors with the same data."""
        for references in self._by_memory.values():
            distinct: list[Reference] = []
            for reference in references if len(references) > 1 else ():
                if not reference.registered:
                    break
                if first := next(
                    (other for other in distinct if overlap(other.value, reference.value)), None
                ):
                    yield first, reference
                else:
                    distinct.append(reference)


def _is_scratch(reference: Reference) -> bool:
    for step in itertools.islice(reference.lineage(), 2):  # The attribute itself, or an item of it.
        if (
            step.slot is ReferenceKind.ATTRIBUTE
            and step.parent
            and issubclass(type(step.parent.value), nn.Module)
        ):
            return is_refreshed_by_torch(step.parent.value, step.key)
    return False


def _names_in_parameters_override(kind: type) -> set[str]:
    """The attributes that a class's own `parameters` mentions, also through its other methods.

    Calling it instead could fail, or change the model.
    """
    members = [pair for base in kind.__mro__ if base is not nn.Module for pair in vars(base).items()]
    names: set[str] = set()
    pending = ["parameters", "named_parameters"]
    for wanted in pending:
        functions = (
            each.fget if type(each) is property else each for name, each in members if name == wanted
        )
        codes = [inspect.unwrap(each).__code__ for each in functions if type(each) is FunctionType]
        for code in codes:
            codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
            pending += set(code.co_names) - names
            names.update(code.co_names)
    return names
