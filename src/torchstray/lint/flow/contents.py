"""What is inside a value, and what a value looks like when it is read back after a move."""

import ast
from collections.abc import Iterator
from dataclasses import replace

from torchstray.lint.flow.frame import Frame
from torchstray.lint.flow.joins import join_all
from torchstray.lint.flow.trace import Slot
from torchstray.lint.flow.values import (
    Const,
    Container,
    Data,
    Device,
    Function,
    Holder,
    Layer,
    MemberKind,
    Partial,
    Value,
    is_none,
)

_MAX_DEPTH = 4


def leaves(value: Value, depth: int = _MAX_DEPTH) -> Iterator[Value]:
    """`value`, or what it holds if it is a container, a partial or a closure."""
    inner: list[Value]
    if type(value) is Container:
        inner = value.items
    elif type(value) is Partial:
        inner = [value.target, *value.positional, *value.named.values()]
    elif type(value) is Function and value.closure:
        inner = [value.closure.names[name] for name in _captured(value) if name in value.closure.names]
        inner += value.defaults.values()
    else:
        yield value
        return
    if depth:
        for item in inner:
            yield from leaves(item, depth - 1)


def _captured(function: Function) -> list[str]:
    arguments = {argument.arg for argument in function.node.args.args}
    names = (node.id for node in ast.walk(function.node) if isinstance(node, ast.Name))
    return [name for name in dict.fromkeys(names) if name not in arguments]


def follows_moves(data: Data) -> bool:
    """A registered Parameter keeps its identity through a move, so any reference to it stays right."""
    return (
        data.role is MemberKind.PARAMETER
        and data.storage is not None
        and data.storage.role is MemberKind.PARAMETER
    )


def read_from(slot: Slot | None, value: Value, frame: Frame) -> Value:
    """`value` as it comes out of `slot`: once the model has moved, its tensors are left behind."""
    if slot is None:
        return value
    if isinstance(value, Holder):
        value.holder = value.holder or slot
    elif frame.run.before_move:
        return value
    elif type(value) is Data:
        if follows_moves(value):
            return Data(True, True, role=value.role, storage=value.storage)
        if value.tensor or value.argument:
            return replace(value, on_model_device=False, sources=frozenset({slot}), moved=frozenset())
    elif is_none(value):
        return unset(slot)
    elif type(value) is Device or (type(value) is Const and value.value == "cpu"):
        return Device(slot)
    return value


def unset(slot: Slot) -> Data:
    """Whatever another call may have left in `slot`."""
    return Data(sources=frozenset({slot}))


def items_of(container: Container, frame: Frame) -> list[Value]:
    if container.holder is None:
        return container.items
    if not container.items and not frame.run.before_move:
        return [unset(container.holder)]
    return [read_from(container.holder, item, frame) for item in container.items]


def element_of(value: Value, frame: Frame) -> Value:
    """What iterating over `value` gives."""
    if type(value) is Container:
        return join_all(value.keys if value.kind == "dict" else items_of(value, frame))
    if type(value) is Layer:
        return child_of(value)
    if type(value) is Data and (value.on_model_device or value.sources):
        dims = 0 if value.on_model_device or value.dims is None else fewer_dims(value.dims, 1)
        return Data(
            value.tensor and not value.mixed,
            value.on_model_device,
            value.sources,
            dims,
            evidence=value.evidence,
        )
    is_on_cpu = type(value) is Data and value.explicit_cpu and value.tensor
    return Data(is_on_cpu, explicit_cpu=is_on_cpu)


def child_of(layer: Layer) -> Layer:
    """Any child of a layer. It is registered wherever its parent is."""
    cls = next((part.cls for part in layer.parts if part.cls), None)
    name = layer.parts[0].name if layer.parts else "Module"
    child = Layer(name, layer.site, cls, layer.stateful, whole=layer, holder=layer.holder)
    child.registered = layer.registered or layer.site is None
    return child


def is_registered(layer: Layer) -> bool:
    whole = layer.whole
    return layer.registered or (whole is not None and (whole.escaped or is_registered(whole)))


def fewer_dims(dims: int | None, count: int) -> int | None:
    if dims is None or not count:
        return dims
    return max(dims - count, 0) if dims < 10 else None


def data_in(values: list[Value], frame: Frame, depth: int = 2) -> list[Data]:
    """The operands among arguments, those in lists included."""
    found = []
    for value in values:
        if type(value) is Data:
            found.append(value)
        elif type(value) is Container and depth:
            found += data_in(items_of(value, frame), frame, depth - 1)
    return found


def family(layer: Layer) -> list[Layer]:
    """A layer and all its parts."""
    found = {layer: None}
    todo = list(layer.parts)
    while todo:
        part = todo.pop()
        if part not in found:
            found[part] = None
            todo += part.parts
    return list(found)


def layers_in(value: Value) -> list[Layer]:
    return [leaf for leaf in leaves(value) if type(leaf) is Layer]


def register(layer: Layer) -> None:
    for part in family(layer):
        part.registered = True
        if part.whole:
            part.whole.escaped = True  # Its other children cannot be told from this one.


def mentions_device(value: Value) -> bool:
    if type(value) is Container:
        return any(type(item) is Device for item in value.items)
    return type(value) is Device
