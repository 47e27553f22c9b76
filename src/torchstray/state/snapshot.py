"""Putting a model back exactly as it was, after its own code has run.

`copy.deepcopy` cannot serve: it refuses non-leaf tensors and locks, and a copied closure still refers to
the original model. So the model itself is used, and every container in it is refilled afterwards.
"""

import random
import sys
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchstray.compat.modules import BOOKKEEPING, own_buffers, own_parameters
from torchstray.compat.scripting import is_scripted, script_attributes, set_script_attribute
from torchstray.compat.storage import disable_torch_function, set_version, storage_of, version_of
from torchstray.state.contents import MEMOISER, OWN_PREFIX, Layout, table_of
from torchstray.state.copies import copy_of_iterator, is_built_in_iterator
from torchstray.state.hooks import hook_constants
from torchstray.state.object_graph import ObjectGraph
from torchstray.state.walk import Walk
from torchstray.state.writing import Writer

Undo = Callable[[], object]

_GENERATOR = type(torch.default_generator)  # A simulation puts a subclass in `torch.Generator`.


@contextmanager
def references_preserved(root: object) -> Iterator[list[Any]]:
    """Undo every change to what refers to what in `root`. Gives the objects in it, and copies no tensor."""
    with ExitStack() as stack:
        values = remember_references(root, stack)
        for kind in {
            base for value in values if isinstance(value, nn.Module) for base in type(value).__mro__
        }:
            stack.callback(_restore_class, kind, dict(vars(kind)))
        yield values


def remember_references(root: object, stack: ExitStack) -> list[Any]:
    """Make `stack` put every object in `root` back as it is now, and give those objects."""
    walk = Walk(root)
    found = {id(reference.value): reference.value for reference in walk}
    for module in [value for value in found.values() if issubclass(type(value), nn.Module)]:
        steps = (step for constant in hook_constants(module) for step in constant.reference.lineage())
        found |= {id(step.value): step.value for step in steps}
    values = list(found.values())
    for value in values:
        for undo in _undos(value, walk.layout(value)):
            stack.callback(undo)
    return values


@contextmanager
def preserved(*roots: object) -> Iterator[None]:
    """Undo all changes to `roots` and the random state. Meanwhile their tensors use copied memory."""
    with ExitStack() as stack:
        found = [stack.enter_context(references_preserved(root)) for root in roots]
        values = {id(value): value for each in found for value in each}.values()
        copies: dict[int, torch.UntypedStorage] = {}
        for tensor in (value for value in values if issubclass(type(value), Tensor)):
            stack.enter_context(gradient_set_aside(tensor))
            stack.enter_context(_on_copied_memory(tensor, copies))
        del copies
        for root in roots:
            _substitute_iterators(root)
        generators = [torch.default_generator, random, getattr(sys.modules.get("numpy"), "random", None)]
        for undo in _value_undos([*values, *generators]):
            stack.callback(undo)
        yield


def _substitute_iterators(root: object) -> None:
    """An iterator cannot be wound back, so the model gets a copy wherever Python can make one."""
    graph, writer, iterators = ObjectGraph(), Writer(), set()
    for reference in Walk(root):
        node = graph.add(reference)
        if is_built_in_iterator(reference.value):
            iterators.add(node)
    for node in iterators:
        if (duplicate := copy_of_iterator(node.value)) is not None:
            writer.replace(node, duplicate)


@contextmanager
def gradient_set_aside(tensor: Tensor) -> Iterator[None]:
    with disable_torch_function():
        holds_gradient = tensor.is_leaf or tensor.retains_grad
        gradient = tensor.grad if holds_gradient else None
        if holds_gradient:
            tensor.grad = None
    try:
        yield
    finally:
        with disable_torch_function():
            if holds_gradient:
                tensor.grad = gradient


@contextmanager
def _on_copied_memory(tensor: Tensor, copies: dict[int, torch.UntypedStorage]) -> Iterator[None]:
    """Tensors that share memory share its copy, so aliases and ties behave as they did."""
    with disable_torch_function():
        original, version, requires_grad = tensor.data, version_of(tensor), tensor.requires_grad
        kind, storage = type(tensor), storage_of(tensor)
        if storage is None or tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg():
            tensor.data = original.clone()
        elif kind.__torch_dispatch__ is Tensor.__torch_dispatch__:
            if id(storage) not in copies:
                copies[id(storage)] = storage.clone()
            place = (int(original.storage_offset()), original.shape, original.stride())
            tensor.data = original.new_empty(0).set_(copies[id(storage)], *place)
    try:
        yield
    finally:
        with disable_torch_function():
            tensor.__class__ = kind  # A lazy parameter changes its class when it is first used.
            tensor.data = original
            if tensor.requires_grad != requires_grad and tensor.is_leaf:
                tensor.requires_grad = requires_grad
            set_version(tensor, version)


def _undos(value: Any, layout: Layout | None) -> Iterator[Undo]:
    if layout is None:
        return
    attributes = layout.attributes(value)
    containers = [value, attributes]
    if layout.is_module:
        # A lazy module changes its class when it is first called.
        yield partial(object.__setattr__, value, "__class__", type(value))
        yield partial(object.__setattr__, value, "__dict__", attributes)
        containers += [held for name, held in attributes.items() if _is_bookkeeping(name)]
        if is_scripted(value):
            state = dict([*own_parameters(value).items(), *own_buffers(value).items()]) | script_attributes(
                value
            )
            state["training"] = value.training
            yield from (partial(set_script_attribute, value, *item) for item in state.items())
    for container in containers:
        yield from _refills(container)
    if layout.members and not isinstance(value, partial | types.MethodType):
        yield partial(_restore_members, value, layout, dict(layout.filled_members(value)))
    if type(value) is types.FunctionType:
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # The variable is not bound.
                yield partial(setattr, cell, "cell_contents", cell.cell_contents)
    if type(value) is MEMOISER:
        yield partial(_forget_new_results, value, set(table_of(value)))


def _is_bookkeeping(name: str) -> bool:
    return name in BOOKKEEPING or name.startswith(OWN_PREFIX)


def _refills(container: Any) -> Iterator[Undo]:
    """Through the built-in base's own methods, since a subclass may refuse or redirect them."""
    for base, read, fill in _CONTAINERS:
        if issubclass(type(container), base):
            yield partial(_refill, container, base, fill, list(read(container)))
            return


def _refill(container: Any, base: Any, fill: Callable[[Any, list[Any]], object], items: list[Any]) -> None:
    base.clear(container)
    fill(container, items)


def _fill_ordered(mapping: Any, items: list[Any]) -> None:
    for key, value in items:
        OrderedDict.__setitem__(mapping, key, value)


_CONTAINERS: tuple[tuple[Any, Callable[[Any], Iterable[Any]], Callable[[Any, list[Any]], object]], ...] = (
    (OrderedDict, OrderedDict.items, _fill_ordered),
    (dict, dict.items, dict.update),
    (list, list.__iter__, list.extend),
    (deque, deque.__iter__, deque.extend),
    (set, set.__iter__, set.update),
)


def _restore_members(value: object, layout: Layout, members: dict[str, Any]) -> None:
    now = dict(layout.filled_members(value))
    for name in now.keys() - members.keys():
        layout.members[name].__delete__(value)
    for name, held in members.items():
        if name not in now or now[name] is not held:
            layout.members[name].__set__(value, held)


def _restore_class(kind: type, namespace: dict[str, Any]) -> None:
    for name in vars(kind).keys() - namespace.keys():
        delattr(kind, name)
    for name, held in namespace.items():
        if name not in vars(kind) or vars(kind)[name] is not held:
            setattr(kind, name, held)


def _forget_new_results(memoised: Any, known: set[Any]) -> None:
    table = table_of(memoised)
    added = table.keys() - known
    if added and memoised.cache_info().maxsize is not None:
        memoised.cache_clear()  # A bounded cache cannot lose single entries safely.
    for key in added:
        table.pop(key, None)


def _value_undos(values: Iterable[Any]) -> Iterator[Undo]:
    """For things that change inside, where the walk does not look: random generators and arrays."""
    numpy = sys.modules.get("numpy")
    for value in values:
        kind = type(value)
        if issubclass(kind, _GENERATOR):
            yield partial(value.set_state, value.get_state())
        elif kind is random.Random or value is random:
            yield partial(value.setstate, value.getstate())
        elif numpy is None:
            continue
        elif kind is numpy.ndarray and value.flags.writeable:
            yield partial(numpy.copyto, value, value.copy())
        elif kind is numpy.random.RandomState or value is numpy.random:
            yield partial(value.set_state, value.get_state())
        elif kind is numpy.random.Generator:
            yield partial(setattr, value.bit_generator, "state", value.bit_generator.state)
