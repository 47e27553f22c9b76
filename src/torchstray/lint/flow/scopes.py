"""Looking a name up: locals, closures, globals, imports and builtins."""

import ast

from torchstray.lint.classes import Class
from torchstray.lint.flow import expressions
from torchstray.lint.flow.contents import read_from
from torchstray.lint.flow.frame import Frame, Run
from torchstray.lint.flow.trace import Slot, SlotScope
from torchstray.lint.flow.values import UNKNOWN, Const, Data, Device, Function, Layer, Symbol, Value, is_none
from torchstray.lint.project import Definition, File, Resolution

_MAX_STATIC_LINES = 60
"""A longer definition is a table of settings, which is slow to read and holds no tensor."""


def look_up(name: str, frame: Frame) -> Value:
    value = frame.names.get(name)
    if value is not None:
        return value
    outer = frame.closure
    while outer is not None:
        if name in outer.names:
            value = outer.names[name]
            kept = outer.run.before_move and type(value) is not Device and not is_none(value)
            return read_from(frame.holder, value, frame) if kept else value
        outer = outer.closure
    found = frame.file.resolve(name)
    return Symbol(name) if found is None else value_of(found, frame)


def value_of(found: Resolution, frame: Frame) -> Value:
    if isinstance(found, str):
        return Symbol(found)
    if not isinstance(found, Definition):
        return found or UNKNOWN
    if isinstance(found.node, ast.ClassDef):
        return Class.of(found.file, found.node)
    if isinstance(found.node, ast.Assign | ast.AnnAssign):
        return read_static(found.file, found.node, SlotScope.GLOBAL, frame)
    return Function(found.file, found.node)


def read_static(
    file: File, node: ast.Assign | ast.AnnAssign, scope: SlotScope, frame: Frame, owner: Class | None = None
) -> Value:
    """A global or a class attribute, which is evaluated when it is first needed."""
    slot = frame.run.trace.statics.get(node)
    if slot is None:
        target = node.targets[0] if isinstance(node, ast.Assign) else node.target
        slot = define_static(
            ast.unparse(target), scope, node.value, Frame(frame.run, file, node, owner=owner), node
        )
    return read_slot(slot, frame)


def define_static(
    name: str, scope: SlotScope, expression: ast.expr | None, place: Frame, key: ast.AST
) -> Slot:
    """Evaluate `expression` as it was when its file was imported."""
    trace = place.run.trace
    # Known before it is evaluated, so that a definition in terms of itself ends.
    slot = trace.statics[key] = Slot(name, scope)
    if expression and (expression.end_lineno or 0) - expression.lineno < _MAX_STATIC_LINES:
        frame = Frame(Run(trace, "", before_move=True), place.file, place.statement, owner=place.owner)
        slot.stores.append(frame.store(expressions.evaluate(expression, frame)))
    return slot


def read_slot(slot: Slot, frame: Frame) -> Value:
    value = slot.stores[0].value if slot.stores else UNKNOWN
    if type(value) is Device or (type(value) is Const and value.value == "cpu"):
        return Device()  # A setting, which is changed together with the model's device.
    if type(value) is Const or (type(value) is Layer and slot.scope is SlotScope.GLOBAL):
        return value
    if type(value) is Data and value.explicit_device and slot.scope is SlotScope.GLOBAL:
        return Data(True, not frame.run.before_move)  # A script puts its globals where it puts its model.
    if not frame.run.before_move:
        slot.readers.add(frame.run.entry)
    return read_from(slot, value, frame)
