"""The value of an expression."""

import ast
import re
from collections.abc import Callable
from typing import Any

from torchstray.lint.classes import Class
from torchstray.lint.flow import (
    assignments,
    calls,
    conditions,
    containers,
    layers,
    scopes,
    slots,
    tensors,
)
from torchstray.lint.flow.contents import child_of, element_of, items_of, mentions_device
from torchstray.lint.flow.frame import Frame
from torchstray.lint.flow.joins import MAX_ITEMS, join, join_all
from torchstray.lint.flow.mixing import combine
from torchstray.lint.flow.values import (
    UNKNOWN,
    Const,
    Container,
    Data,
    Device,
    Function,
    Instance,
    Layer,
    MemberKind,
    Optimizer,
    Plain,
    Symbol,
    Value,
    is_none,
    is_number,
    is_text,
    name_in,
)
from torchstray.lint.project import File

_TENSOR_MEMBERS = frozenset({"data", "device", "dtype", "grad", "shape", "T"})
_KNOWS_THE_MODELS_DEVICE = re.compile(r"arg|conf|cfg|opt|param|setting|model|net|accelerator|trainer")


def evaluate(node: ast.expr, frame: Frame) -> Value:
    kind = type(node)
    if kind is ast.Name:  # A third of all nodes, so it skips the table.
        return frame.names.get(node.id) or scopes.look_up(node.id, frame)  # type: ignore[attr-defined]
    handler = _HANDLERS.get(kind)
    return handler(node, frame) if handler else UNKNOWN


def _attribute(node: ast.Attribute, frame: Frame) -> Value:
    owner = evaluate(node.value, frame)
    if type(owner) is Data and owner.role is MemberKind.PARAMETER and node.attr not in _TENSOR_MEMBERS:
        place = slot_on_parameter(node, frame)
        if place and place[1] in place[0].slots:
            return slots.read(*place, frame)
    if node.attr == "device" and type(owner) is Data and not owner.tensor and _is_a_helper(node.value):
        return Device(unknown=True)
    return attribute_of(owner, node.attr, frame)


def _is_a_helper(node: ast.expr) -> bool:
    """Whether it is like `self.replay`, an object that may have another device than the model."""
    match node:
        case ast.Attribute(ast.Name("self"), name):
            return _KNOWS_THE_MODELS_DEVICE.search(name) is None
    return False


def slot_on_parameter(node: ast.Attribute, frame: Frame) -> tuple[Instance, str] | None:
    """The module and slot that stand for an attribute set on a Parameter, such as `self.fc.weight.extra`."""
    root: ast.expr = node
    while isinstance(root, ast.Attribute | ast.Subscript):
        root = root.value
    instance = frame.names.get(root.id) if isinstance(root, ast.Name) else None
    return (instance, ast.unparse(node).partition(".")[2]) if type(instance) is Instance else None


def attribute_of(owner: Value, name: str, frame: Frame) -> Value:
    if type(owner) is Instance:
        return slots.read(owner, name, frame)
    if type(owner) is Symbol:
        return Plain.NUMBER if name in ("pi", "inf", "e") else Symbol(f"{owner.dotted}.{name}")
    if type(owner) is Data:
        return tensors.attribute(owner, name, frame)
    if type(owner) is Layer:
        return layers.attribute(owner, name, frame)
    if type(owner) is Container and owner.kind == "record":
        return containers.item(owner, Const(name), frame)
    if type(owner) is Optimizer:
        layers.note_step(owner, "inspect", None, frame)
    if type(owner) is File:
        return scopes.value_of(owner.member(name), frame)
    if type(owner) is Class and name in owner.members:
        return slots.read_member(owner.members[name], None, frame)
    return owner if type(owner) is Device or (owner is Plain.ARRAY and name == "T") else UNKNOWN


def _subscript(node: ast.Subscript, frame: Frame) -> Value:
    return item_of(evaluate(node.value, frame), evaluate(node.slice, frame), node, frame)


def item_of(owner: Value, key: Value, node: ast.expr, frame: Frame) -> Value:
    if type(owner) is Data:
        return tensors.index(owner, key, frame, node)
    if type(owner) is Container:
        return containers.item(owner, key, frame)
    if type(owner) is Layer:
        if owner.name.startswith("Parameter"):
            return layers.state_of(owner, "weight", frame)
        return owner if key is Plain.SLICE else child_of(owner)
    return Plain.ARRAY if owner is Plain.ARRAY and not is_number(key) else UNKNOWN


def _binary(node: ast.BinOp, frame: Frame) -> Value:
    return operate(evaluate(node.left, frame), node.op, evaluate(node.right, frame), node, frame)


def operate(left: Value, operator: ast.AST, right: Value, node: ast.expr | ast.stmt, frame: Frame) -> Value:
    if type(left) is Container or type(right) is Container:
        if not any(type(each) is Data and each.tensor for each in (left, right)):
            return containers.concatenate(left, right, frame)
    elif is_text(left) or is_text(right):
        if type(operator) is ast.Add:
            return Const(name_in(left) + name_in(right))
        return Const(name_in(left).replace("%d", "{}").replace("%s", "{}"))
    operands = [each for each in (left, right) if type(each) is Data]
    if not operands:
        return Plain.ARRAY if Plain.ARRAY in (left, right) else Plain.NUMBER
    result = combine(operands, frame, node, strict=type(operator) is ast.MatMult)
    return Plain.ARRAY if result is UNKNOWN and Plain.ARRAY in (left, right) else result


def _unary(node: ast.UnaryOp, frame: Frame) -> Value:
    operand = evaluate(node.operand, frame)
    if type(node.op) is ast.Not:
        return Plain.NUMBER
    if type(operand) is Const:
        negated = type(node.op) is ast.USub and isinstance(operand.value, int | float) and -operand.value
        return Const(negated) if negated else Plain.NUMBER
    return combine([operand], frame, node) if type(operand) is Data else operand


def _compare(node: ast.Compare, frame: Frame) -> Value:
    values = [evaluate(each, frame) for each in (node.left, *node.comparators)]
    if any(map(mentions_device, values)) and not any(map(is_none, values)):
        frame.run.compared_devices = True
    if isinstance(node.ops[0], ast.Is | ast.IsNot | ast.In | ast.NotIn):
        return Plain.NUMBER
    operands = [each for each in values if type(each) is Data]
    return combine(operands, frame, node) if any(each.tensor for each in operands) else UNKNOWN


def _conditional(node: ast.IfExp, frame: Frame) -> Value:
    evaluate(node.test, frame)
    decided = conditions.choose_arm(node, frame)
    if decided is not None:
        return evaluate(node.body if decided else node.orelse, frame)
    return join(evaluate(node.body, frame), evaluate(node.orelse, frame))


def _sequence(node: ast.List | ast.Tuple | ast.Set, frame: Frame) -> Container:
    result = Container(
        type(node).__name__.lower(), exact=len(node.elts) <= MAX_ITEMS, nodes=node.elts[:MAX_ITEMS]
    )
    for element in result.nodes:
        if type(element) is ast.Starred:
            spread = evaluate(element.value, frame)
            result.items += (
                items_of(spread, frame)[:8] if type(spread) is Container else [element_of(spread, frame)]
            )
            result.exact = False
        else:
            result.items.append(evaluate(element, frame))
    return result


def _dict(node: ast.Dict, frame: Frame) -> Container:
    result = Container("dict", exact=len(node.keys) <= MAX_ITEMS, nodes=node.values[:MAX_ITEMS])
    for key, value in zip(node.keys, result.nodes, strict=False):
        if key is None:
            containers.extend(result, evaluate(value, frame), frame)
        else:
            result.keys.append(evaluate(key, frame))
            result.items.append(evaluate(value, frame))
    return result


def _comprehension(node: ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp, frame: Frame) -> Value:
    outer, frame.names = frame.names, dict(frame.names)
    for generator in node.generators:
        assignments.assign(generator.target, element_of(evaluate(generator.iter, frame), frame), frame)
        for condition in generator.ifs:
            evaluate(condition, frame)
    if isinstance(node, ast.DictComp):
        result = Container(
            "dict", [evaluate(node.value, frame)], [evaluate(node.key, frame)], nodes=[node.value]
        )
    else:
        kind = {ast.ListComp: "list", ast.SetComp: "set", ast.GeneratorExp: "iterator"}[type(node)]
        result = Container(kind, [evaluate(node.elt, frame)], nodes=[node.elt])
    frame.names = outer
    return result


def _formatted(node: ast.JoinedStr, frame: Frame) -> Value:
    pattern = ""
    for part in node.values:
        value = evaluate(part.value if isinstance(part, ast.FormattedValue) else part, frame)
        if type(value) is Device:
            return value
        pattern += name_in(value)
    return Const(pattern)


def _named(node: ast.NamedExpr, frame: Frame) -> Value:
    value = frame.names[node.target.id] = evaluate(node.value, frame)
    return value


def closure(node: ast.Lambda | ast.FunctionDef, frame: Frame) -> Function:
    names = [each.arg for each in node.args.posonlyargs + node.args.args]
    defaults = zip(reversed(names), reversed(node.args.defaults), strict=False)
    kept = {name: evaluate(default, frame) for name, default in defaults}
    return Function(frame.file, node, frame.owner, closure=frame, defaults=kept)


def _yield(node: ast.Yield, frame: Frame) -> Value:
    frame.results.append(Container("iterator", [evaluate(node.value, frame)] if node.value else []))
    return UNKNOWN


_HANDLERS: dict[type[ast.expr], Callable[[Any, Frame], Value]] = {
    ast.Attribute: _attribute,
    ast.BinOp: _binary,
    ast.BoolOp: lambda node, frame: join_all([evaluate(each, frame) for each in node.values]),
    ast.Call: lambda node, frame: calls.evaluate_call(node, frame),
    ast.Compare: _compare,
    ast.Constant: lambda node, _: Plain.SLICE if node.value is ... else Const(node.value),
    ast.Dict: _dict,
    ast.DictComp: _comprehension,
    ast.GeneratorExp: _comprehension,
    ast.IfExp: _conditional,
    ast.JoinedStr: _formatted,
    ast.Lambda: lambda node, frame: closure(node, frame),
    ast.List: _sequence,
    ast.ListComp: _comprehension,
    ast.NamedExpr: _named,
    ast.Set: _sequence,
    ast.SetComp: _comprehension,
    ast.Slice: lambda _node, _frame: Plain.SLICE,
    ast.Subscript: _subscript,
    ast.Tuple: _sequence,
    ast.UnaryOp: _unary,
    ast.Yield: _yield,
}
