"""One reference in a model's state, and the way to it from the root."""

import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from torch import distributions, nn


class ReferenceKind(Enum):
    """How an object holds a value. The comments say what a reference's `key` is."""

    ROOT = auto()
    PARAMETER = auto()  # The registered name, here and for the next two.
    BUFFER = auto()
    CHILD = auto()
    ATTRIBUTE = auto()  # A name in the instance's `__dict__`.
    MEMBER = auto()  # A name that the type stores: `__slots__`, a partial's `args`, a method's `__self__`.
    CLASS_ATTRIBUTE = auto()  # A name in a class of the instance.
    FIELD = auto()  # A namedtuple's field name.
    ITEM = auto()  # An index or a dict key.
    ELEMENT = auto()  # The position of a set's element, or of a dict's key.
    CELL = auto()  # A position in a function's `__closure__`.
    MEMO = auto()  # The arguments under which `functools.lru_cache` keeps a result.


DISTRIBUTIONS = (distributions.Distribution, distributions.Transform)
REGISTERED_SLOTS = frozenset({ReferenceKind.PARAMETER, ReferenceKind.BUFFER, ReferenceKind.CHILD})


@dataclass(slots=True, eq=False, repr=False)
class Reference:
    """`parent.value` holds `value`. Links, not strings, keep a walk linear however deep the nesting."""

    value: Any
    parent: "Reference | None" = None
    slot: ReferenceKind = ReferenceKind.ROOT
    key: Any = None
    registered: bool = True
    """Whether every step from the root is a registered one, so that a move of the root reaches it."""
    ignored: bool = False
    """Whether `torchstray.ignore` covers it, or something above it."""

    def __repr__(self) -> str:
        return f"<Reference {self.path or 'root'}: {type(self.value).__name__}>"

    @property
    def path(self) -> str:
        """As Python would spell it from the root: `encoder.heads[1]`, `styles['calm']`."""
        return self.path_from(None)

    def is_at(self, path: str) -> bool:
        """The same as comparing with `self.path`, which is slow to spell when the nesting is deep."""
        return f".{path}".endswith(self._step()) and self.path == path

    def path_from(self, ancestor: "Reference | None") -> str:
        steps = []
        for reference in self.lineage():
            if reference is ancestor:
                break
            steps.append(reference._step())
        return "".join(reversed(steps)).removeprefix(".")

    def lineage(self) -> Iterator["Reference"]:
        """This reference, its parent, and so on up to the root."""
        reference: Reference | None = self
        while reference is not None:
            yield reference
            reference = reference.parent

    @property
    def attribute(self) -> "Reference":
        """The reference on the way here that the nearest module above holds directly."""
        for reference in self.lineage():
            if reference.parent is not None and issubclass(type(reference.parent.value), nn.Module):
                return reference
        return self

    @property
    def owner(self) -> nn.Module | None:
        """The nearest module above."""
        holder = self.attribute.parent
        return holder.value if holder is not None and issubclass(type(holder.value), nn.Module) else None

    def _step(self) -> str:
        match self.slot:
            case ReferenceKind.ROOT:
                return ""
            case ReferenceKind.ITEM:
                return f"[{_spell(self.key)}]"
            case ReferenceKind.ELEMENT:
                return f"{{{self.key}}}"
            case ReferenceKind.CELL:
                return f".__closure__[{self.key}].cell_contents"
            case ReferenceKind.MEMO:
                return "(...)"
        # A numbered child stays `layers.0`, the spelling that people know from `state_dict`.
        return f".{self.key}"


def subject_of(reference: Reference) -> Reference:
    """What a finding names: an unregistered layer and not its weight, a distribution and not its mean."""
    if reference.slot in REGISTERED_SLOTS:
        return next(step for step in reference.lineage() if step.slot not in REGISTERED_SLOTS)
    subject = reference
    for step in reference.lineage():
        if step is not reference and issubclass(type(step.value), nn.Module):
            break
        if issubclass(type(step.value), DISTRIBUTIONS):
            subject = step
    return subject


def _spell(key: object) -> str:
    """A dict key as source, without running a `__repr__` of the user's."""
    if isinstance(key, Enum):
        return f"{type(key).__name__}.{key.name}"
    if type(key) is tuple:
        return f"({', '.join(map(_spell, key))}{',' * (len(key) == 1)})"
    if type(key) is str:
        return repr(key)
    if type(key).__module__ in ("builtins", "torch") and not hasattr(key, "__len__"):
        return reprlib.repr(key)
    return f"<{type(key).__name__}>"
