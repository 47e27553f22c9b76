"""Tensors in objects that can be neither walked nor written: generators, iterators, arrays of objects."""

import gc
import sys
import types
from collections.abc import Iterable, Iterator, MappingView
from typing import Any

from torchstray.mend.failures import listed, warn
from torchstray.mend.treatment import MovePolicy, Treatments, is_tensor
from torchstray.state.walk import Walk, is_state

_SEE_THROUGH = (Iterator, MappingView, list, tuple, dict, set, frozenset, types.CellType)
_MOST_LOOKED_AT = 10_000


def warn_of_opaque(root: object) -> None:
    if paths := opaque_paths(root):
        warn(
            f"the tensors in {listed(paths)} cannot be written, so no move carries them. "
            "Keep them in a list, or say that they should stay with torchstray.ignore."
        )


def opaque_paths(root: object) -> list[str]:
    treatments = Treatments()
    return [
        holding.path or type(root).__name__
        for holding in Walk(root, treatments.enters)
        if _is_opaque(holding.value)
        and treatments.of(holding) is not MovePolicy.LEFT
        and _hides_state(holding.value)
    ]


def _is_opaque(value: object) -> bool:
    kind = type(value)
    is_built_in = kind.__module__ in ("builtins", "itertools", "_collections")
    return (is_built_in and issubclass(kind, Iterator | MappingView)) or _is_array_of_objects(value)


def _is_array_of_objects(value: Any) -> bool:
    return type(value) is getattr(sys.modules.get("numpy"), "ndarray", None) and value.dtype.hasobject


def _hides_state(value: Any) -> bool:
    seen, pending = {id(value)}, [value]
    while pending and len(seen) < _MOST_LOOKED_AT:
        for held in _referents(pending.pop()):
            if is_tensor(held) or (is_state(held) and type(value) is not types.GeneratorType):
                return True
            if id(held) not in seen and issubclass(type(held), _SEE_THROUGH):
                seen.add(id(held))
                pending.append(held)
    return False


def _referents(value: Any) -> Iterable[object]:
    return value.ravel().tolist() if _is_array_of_objects(value) else gc.get_referents(value)
