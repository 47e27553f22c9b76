"""Assigning to a name, an attribute, an item or several of them."""

import ast

from torchstray.lint.flow import (
    containers,
    expressions,
    factories,
    layers,
    slots,
)
from torchstray.lint.flow.contents import element_of, family, items_of
from torchstray.lint.flow.frame import Frame
from torchstray.lint.flow.trace import Slot, UseKind
from torchstray.lint.flow.values import (
    UNKNOWN,
    Const,
    Container,
    Data,
    Grad,
    Instance,
    Layer,
    MemberKind,
    Value,
    is_false,
    is_true,
)


def assign(target: ast.expr, value: Value, frame: Frame) -> None:
    if type(target) is ast.Name:
        frame.names[target.id] = Data() if value is UNKNOWN and not frame.run.before_move else value
    elif type(target) is ast.Attribute:
        _assign_attribute(target, value, frame)
    elif type(target) is ast.Subscript:
        _assign_item(target, value, frame)
    elif isinstance(target, ast.Tuple | ast.List):
        exact = type(value) is Container and value.exact and len(value.items) == len(target.elts)
        items = items_of(value, frame) if type(value) is Container and exact else None
        for index, element in enumerate(target.elts):
            part = items[index] if items else element_of(value, frame)
            if isinstance(element, ast.Starred):
                assign(element.value, Container("list", [part]), frame)
            elif isinstance(element, ast.Tuple) and type(part) is Data and not part.tensor:
                assign(element, UNKNOWN, frame)  # In `x, (h, w) = child(x)`, these are as likely sizes.
            else:
                assign(element, part, frame)


def _assign_attribute(target: ast.Attribute, value: Value, frame: Frame) -> None:
    owner = expressions.evaluate(target.value, frame)
    if type(owner) is Instance:
        slots.write(owner, target.attr, value, frame)
    elif type(owner) is Layer:
        layers.assign(owner, target.attr, value, frame)
    elif type(owner) is Container and owner.kind == "record":
        containers.insert(owner, Const(target.attr), value, None, frame)
    elif type(owner) is Data and owner is not UNKNOWN:
        _assign_on_tensor(owner, target, value, frame)
    elif type(value) is Layer:
        layers.mark_escaped(value)


def _assign_on_tensor(owner: Data, target: ast.Attribute, value: Value, frame: Frame) -> None:
    layer = owner.storage.layer if owner.storage else None
    if target.attr == "requires_grad":
        owner.grad = Grad.ASKED if is_true(value) else None
        for part in family(layer) if layer and is_false(value) else ():
            part.frozen = True
    elif target.attr == "data":
        if layer:
            layer.touched = True
        if owner.storage and owner.storage.role and getattr(value, "storage", None) is not owner.storage:
            other = value.storage.layer if type(value) is Data and value.storage else None
            if other is None or other is not layer:
                factories.note_tie(value, layer, frame)
    elif owner.role is MemberKind.PARAMETER and target.attr != "grad":
        if place := expressions.slot_on_parameter(target, frame):
            slots.write(*place, value, frame)
    elif type(value) is Data and value.moved:
        # `self.prior.loc = self.prior.loc.to(device)` moves a part of what `owner` was read from.
        for origin in owner.sources & value.moved:
            if type(origin) is Slot:
                origin.stores.append(frame.store(value))


def _assign_item(target: ast.Subscript, value: Value, frame: Frame) -> None:
    owner, key = expressions.evaluate(target.value, frame), expressions.evaluate(target.slice, frame)
    if type(owner) is Container:
        statement = frame.statement
        if owner.kind == "list":  # A list of empty tensors is there to be overwritten.
            owner.items = [item for item in owner.items if not (type(item) is Data and item.empty)]
        containers.insert(
            owner, key, value, statement.value if type(statement) is ast.Assign else None, frame
        )
    elif type(owner) is Layer:
        layers.assign(owner, "", value, frame)
    elif type(owner) is Data and owner.tensor:
        frame.record(UseKind.WRITTEN, owner, target)  # The value and the index may be on any device.
        if type(value) is Data and value.explicit_cpu:
            frame.record(UseKind.FILLED_FROM_DEVICE, owner, target)
    else:
        layers.mark_escaped(value)
