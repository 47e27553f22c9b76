"""Shallow copies and rebuilt containers, made without running the user's constructors.

`copy.copy` cannot serve: it gives a function back as it is, calls a dict subclass's own methods, and cuts
an inverse transform off from the transform that it inverts.
"""

import collections
import copy
import functools
import types
import warnings
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, distributions

from torchstray.compat.modules import BOOKKEEPING
from torchstray.state.contents import Layout, behind_proxy


def shallow_copy(value: Any, layout: Layout) -> Any:
    """Another object of the same type that holds the same things."""
    kind = type(value)
    if kind is types.FunctionType:
        return function_with(value, value.__closure__)
    if kind is types.CellType:
        return types.CellType(value.cell_contents)
    if kind is types.MappingProxyType:
        return types.MappingProxyType(dict(behind_proxy(value)))
    duplicate = _same_items(value)
    attributes = layout.attributes(duplicate)
    attributes.update(layout.attributes(value))
    if not issubclass(kind, functools.partial):
        for name, held in layout.filled_members(value):
            layout.members[name].__set__(duplicate, held)
    if layout.is_module:
        attributes.update({name: copy.copy(attributes[name]) for name in BOOKKEEPING & attributes.keys()})
    if issubclass(kind, distributions.Transform):
        # A transform remembers its inverse weakly, and that one still inverts the original.
        attributes.update({name: None for name, held in attributes.items() if type(held) is weakref.ref})
    return duplicate


def _same_items(value: Any) -> Any:
    kind: Any = type(value)
    if issubclass(kind, Tensor):
        return value.view_as(value)
    if issubclass(kind, functools.partial):
        return functools.partial.__new__(kind, value.func, *value.args, **value.keywords)
    if issubclass(kind, dict):
        return _same_pairs(value)
    if issubclass(kind, collections.deque):
        queue = collections.deque.__new__(kind)
        collections.deque.__init__(queue, collections.deque.__iter__(value), value.maxlen)
        return queue
    for base in (tuple, frozenset):
        if issubclass(kind, base):
            return _immutable(kind, base, base.__iter__(value))
    for mutable in (list, set):
        if issubclass(kind, mutable):
            duplicate: Any = mutable.__new__(kind)
            mutable.__init__(duplicate, mutable.__iter__(value))
            return duplicate
    try:
        return object.__new__(kind)
    except TypeError:  # A built-in base keeps state that only the type itself can copy.
        return copy.copy(value)


def _same_pairs(mapping: Any) -> Any:
    base = dict_base(mapping)
    duplicate = base.__new__(type(mapping))
    for key, held in base.items(mapping):
        base.__setitem__(duplicate, key, held)
    if isinstance(mapping, collections.defaultdict):
        object.__setattr__(duplicate, "default_factory", mapping.default_factory)
    return duplicate


def is_built_in_iterator(value: object) -> bool:
    """Whether it is an iterator whose position is out of a walk's reach. Generators are among them."""
    kind = type(value)
    return kind.__module__ in ("builtins", "itertools", "_collections") and issubclass(kind, Iterator)


def copy_of_iterator(iterator: Any) -> Any:
    """One that gives the same objects, and advances alone. None if it rests on a generator or the like."""
    try:
        with warnings.catch_warnings(action="ignore"):  # From Python 3.14 on, itertools raises here.
            build, arguments, *state = iterator.__reduce__()[:3]
        duplicate = build(*map(_with_own_iterators, arguments))
        if state and state[0] is not None:
            duplicate.__setstate__(_with_own_iterators(state[0]))
    except TypeError:
        return None
    return duplicate


def _with_own_iterators(value: Any) -> Any:
    """Raises `TypeError` for an iterator that cannot be copied."""
    if type(value) in (tuple, list):
        return type(value)(map(_with_own_iterators, value))
    if not isinstance(value, Iterator):
        return value
    if not is_built_in_iterator(value) or (duplicate := copy_of_iterator(value)) is None:
        raise TypeError(f"cannot copy {type(value).__name__}")
    return duplicate


def dict_base(mapping: object) -> Any:
    """The built-in type whose methods write to `mapping`, whatever a subclass refuses or redirects."""
    return collections.OrderedDict if issubclass(type(mapping), collections.OrderedDict) else dict


def with_items(original: Any, items: Iterable[Any], layout: Layout) -> Any:
    """A tuple or frozenset of the same type, with other items."""
    kind = type(original)
    duplicate = _immutable(kind, tuple if issubclass(kind, tuple) else frozenset, items)
    layout.attributes(duplicate).update(layout.attributes(original))
    return duplicate


def _immutable(kind: Any, base: Any, items: Iterable[Any]) -> Any:
    is_struct_sequence = hasattr(kind, "n_sequence_fields")  # Such as the result of `torch.max`.
    return kind(items) if is_struct_sequence else base.__new__(kind, items)


def function_with(function: Any, closure: Iterable[types.CellType] | None) -> types.FunctionType:
    """A function with the same code, and other cells."""
    cells = None if closure is None else tuple(closure)
    duplicate = types.FunctionType(
        function.__code__, function.__globals__, function.__name__, function.__defaults__, cells
    )
    for name in ("__kwdefaults__", "__module__", "__qualname__", "__doc__", "__annotations__"):
        setattr(duplicate, name, getattr(function, name))
    vars(duplicate).update(vars(function))
    return duplicate
