"""The types that a proof tells apart, and how torch's operations map them."""

import ast
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto

from torchstray.lint.project import FunctionNode
from torchstray.lint.safety import torch_api as api


class Atom(Enum):
    TENSOR = auto()
    """Dense, and not a Parameter."""
    PARAMETER = auto()
    NUMBER = auto()
    NONE = auto()
    UNKNOWN = auto()


@dataclass(frozen=True)
class Items:
    """A list or a tuple, with the types of each element, or with one entry for all of them."""

    elements: tuple["Types", ...]


@dataclass(frozen=True)
class Layer:
    """A module, with the `forward` methods that it may run. One of torch's maps a tensor to a tensor."""

    forwards: tuple[FunctionNode, ...] = ()
    second: "Types | None" = None
    """For one that gives a pair, as a recurrent layer does: what comes after the output."""


Types = frozenset[Atom | Items | Layer]
"""All that a value may be."""

TENSOR: Types = frozenset({Atom.TENSOR})
ANY_TENSOR: Types = frozenset({Atom.TENSOR, Atom.PARAMETER})
NUMBER: Types = frozenset({Atom.NUMBER})
NONE: Types = frozenset({Atom.NONE})
UNKNOWN: Types = frozenset({Atom.UNKNOWN})


def union(parts: Iterable[Types]) -> Types:
    return frozenset().union(*parts)


def element_of(types: Types, index: int | None = None, count: int | None = None) -> Types:
    """What iterating or indexing gives. `index` is used only on a sequence whose length is `count`."""

    def of(each: Atom | Items | Layer) -> Types:
        if not isinstance(each, Items):
            return TENSOR if each in ANY_TENSOR else UNKNOWN
        return (
            each.elements[index]
            if index is not None and len(each.elements) == count
            else union(each.elements)
        )

    return union(map(of, types - NONE))


def result_of(name: str, first: Types, call: ast.Call) -> Types:
    """The result of a function of torch, or of a tensor's method, whose first operand is `first`."""
    if name in api.GIVE_A_NEW_TENSOR or (name == "where" and len(call.args) > 1):
        return TENSOR
    if name in ("max", "min") and not call.keywords and len(call.args) < 2:
        return TENSOR if not call.args or ast.unparse(call.func).startswith("torch.") else UNKNOWN
    if name in api.GIVE_SEVERAL_TENSORS:
        return frozenset({Items((TENSOR,))})
    is_in_place = name.endswith("_") and not name.endswith("__")
    is_cast = name in api.MAY_GIVE_THE_SAME_TENSOR and (name != "type" or call.args)
    return first if is_in_place or is_cast else UNKNOWN
