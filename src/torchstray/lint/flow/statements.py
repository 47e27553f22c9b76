"""Running statements. Every arm of a condition runs, and a loop's body runs once."""

import ast
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torchstray.lint.classes import Class
from torchstray.lint.flow import (
    assignments,
    calls,
    conditions,
    containers,
    expressions,
    layers,
    scopes,
    slots,
)
from torchstray.lint.flow.contents import data_in, element_of
from torchstray.lint.flow.frame import Arguments, Frame
from torchstray.lint.flow.joins import join
from torchstray.lint.flow.trace import DroppedMove, UseKind
from torchstray.lint.flow.values import (
    NONE,
    SOME_DIMS,
    UNKNOWN,
    Container,
    Data,
    Device,
    Instance,
    Layer,
    Plain,
    Symbol,
    Value,
)
from torchstray.lint.project import imports_of

_LEAVE = (ast.Return, ast.Raise, ast.Continue, ast.Break)


def execute(body: Sequence[ast.stmt], frame: Frame) -> bool:
    """Run a block, and say whether control can reach its end."""
    for statement in body:
        frame.statement = statement
        handler = _HANDLERS.get(type(statement))
        if (handler and handler(statement, frame) is False) or isinstance(statement, _LEAVE):
            return False
    return True


def _arms(node: ast.AST, arms: Sequence[Sequence[ast.stmt]], frame: Frame) -> bool:
    """Run each arm from the same state, and join the states of those that reach their end."""
    run, names, fresh, branch = frame.run, frame.names, frame.run.fresh, frame.run.branch
    ends = []
    for index, arm in enumerate(arms):
        frame.names, run.fresh = dict(names), dict(fresh)
        run.branch = (*branch, (node, index))
        if type(node) is ast.If:
            conditions.narrow(node.test, index == 0, frame)
        if execute(arm, frame):
            ends.append((frame.names, run.fresh))
    run.branch = branch
    frame.names, run.fresh = ends[0] if ends else (names, fresh)
    for other_names, other_fresh in ends[1:]:
        for name, value in other_names.items():
            known = frame.names.get(name)
            if known is not value:
                frame.names[name] = value if known is None else join(known, value)
        run.fresh = {
            slot: join(value, other_fresh[slot]) for slot, value in run.fresh.items() if slot in other_fresh
        }
    return bool(ends)


def _if(node: ast.If, frame: Frame) -> bool:
    expressions.evaluate(node.test, frame)
    decided = conditions.choose_arm(node, frame)
    if decided is not None:
        return execute(node.body if decided else node.orelse, frame)
    if conditions.is_first_pass(node, frame):
        execute(node.body, frame)
        return _arms(node, ((), node.orelse), frame)
    return _arms(node, (node.body, node.orelse), frame)


def _loop(node: ast.For | ast.While, frame: Frame) -> None:
    if isinstance(node, ast.While):
        expressions.evaluate(node.test, frame)
    else:
        element = element_of(expressions.evaluate(node.iter, frame), frame)
        assignments.assign(node.target, _batch(node) or element, frame)
    outer, frame.loop = frame.loop, node
    # The body is taken to run, as it does in any program that works.
    _arms(node, (node.body,), frame)
    frame.loop = outer
    execute(node.orelse, frame)


def _batch(node: ast.For) -> Value | None:
    """`for x, y in loader` unpacks tensors. A whole batch may be an object that moves in place."""
    match node.iter, node.target:
        case ast.Call(func=ast.Name(id="enumerate"), args=[source, *_]), ast.Tuple(
            elts=[_, ast.Tuple() as target]
        ):
            counted = True
        case ast.Call(func=ast.Name(id="enumerate" | "zip")), _:
            return None
        case source, ast.Tuple() as target:
            counted = False
        case _:
            return None
    if "loader" not in ast.unparse(source).lower():
        return None
    batch = containers.pair(*(Data(True, made_on_cpu=True) for _ in target.elts))
    return containers.pair(Plain.NUMBER, batch) if counted else batch


def _with(node: ast.With, frame: Frame) -> bool:
    run = frame.run
    saved = run.no_grad, run.default_device, run.expects_errors
    for item in node.items:
        manager = expressions.evaluate(item.context_expr, frame)
        text = frame.file.source.segment(item.context_expr)
        run.no_grad |= "no_grad" in text or "inference_mode" in text
        run.expects_errors |= "raises" in text.lower()
        if type(manager) is Device or "init_empty_weights" in text:
            run.default_device = (manager.name or "some") if type(manager) is Device else "empty"
        if item.optional_vars:
            assignments.assign(item.optional_vars, UNKNOWN, frame)
    reached = execute(node.body, frame)
    run.no_grad, run.default_device, run.expects_errors = saved
    return reached


def _try(node: ast.Try, frame: Frame) -> bool:
    expected, frame.run.expects_errors = (
        frame.run.expects_errors,
        frame.run.expects_errors or len(node.body) == 1,
    )
    reached = _arms(node, [node.body + node.orelse, *(handler.body for handler in node.handlers)], frame)
    frame.run.expects_errors = expected
    return execute(node.finalbody, frame) and reached


def _assign(node: ast.Assign, frame: Frame) -> None:
    value = expressions.evaluate(node.value, frame)
    if isinstance(node.value, ast.BoolOp | ast.Compare):
        value = conditions.flag_of(node.value, frame) or value
    for target in node.targets:
        assignments.assign(target, value, frame)


def _annotated_assign(node: ast.AnnAssign, frame: Frame) -> None:
    if node.value:
        assignments.assign(node.target, expressions.evaluate(node.value, frame), frame)


def _augmented_assign(node: ast.AugAssign, frame: Frame) -> None:
    target, value = expressions.evaluate(node.target, frame), expressions.evaluate(node.value, frame)
    if type(target) is Container and target.kind == "list":
        containers.extend(target, value, frame)
    elif type(target) is Layer:
        layers.adopt(target, [value])
    elif type(target) is Data and target.tensor:
        if target.dims == 0 and target.sources and type(value) is Data and value.tensor:
            # A 0-dim CPU tensor may be read by an operation on the device, but not written.
            target = replace(target, dims=SOME_DIMS) if value.on_model_device else target
        frame.record(UseKind.WRITTEN, target, node)
        result = expressions.operate(target, node.op, value, node, frame)
        if type(node.target) is ast.Name and not frame.run.before_move:
            assignments.assign(node.target, result, frame)
    elif type(node.target) is not ast.Subscript:
        assignments.assign(node.target, expressions.operate(target, node.op, value, node, frame), frame)


def _expression(node: ast.Expr, frame: Frame) -> None:
    call = node.value
    if type(call) is ast.Call and type(call.func) is ast.Attribute and call.func.attr in ("to", "cuda"):
        receiver = expressions.evaluate(call.func.value, frame)
        arguments = calls.evaluate_arguments(call, frame)
        if type(receiver) is Data and not frame.run.expects_errors:
            _drop_move(call, call.func.value, receiver, arguments, frame)
        else:
            calls.call_method(receiver, call.func.attr, arguments, frame)
    elif type(call) is not ast.Constant:
        expressions.evaluate(call, frame)


def _drop_move(call: ast.Call, node: ast.expr, receiver: Data, arguments: Arguments, frame: Frame) -> None:
    local = type(node) is ast.Name and node.id in frame.names
    if receiver is UNKNOWN and type(node) is ast.Name and local:
        receiver = frame.names[node.id] = Data()  # Its next use may show what it is.
    casts = "dtype" in arguments.named or any(
        type(each) is Symbol or each is Plain.DTYPE or (type(each) is Data and each.tensor)
        for each in arguments.positional
    )
    frame.record(UseKind.DROPPED, receiver, call)
    scope = frame.loop or frame.function or frame.file.tree
    frame.run.trace.dropped_moves.append(DroppedMove(frame.site(), call, receiver, scope, casts, local))


def _return(node: ast.Return, frame: Frame) -> None:
    frame.results.append(expressions.evaluate(node.value, frame) if node.value else NONE)
    if len(frame.run.stack) == 1 and not frame.run.before_move:
        for data in data_in(frame.results[-1:], frame):
            frame.record(UseKind.RETURNED, data, node)


def _delete(node: ast.Delete, frame: Frame) -> None:
    for target in node.targets:
        if (
            type(target) is ast.Attribute
            and type(owner := expressions.evaluate(target.value, frame)) is Instance
        ):
            slots.probe(owner, target.attr, frame)
            slots.write(owner, target.attr, NONE, frame)


def _define_function(node: ast.FunctionDef, frame: Frame) -> None:
    frame.names[node.name] = expressions.closure(node, frame)


def _define_class(node: ast.ClassDef, frame: Frame) -> None:
    frame.names[node.name] = Class.of(frame.file, node)


def _import(node: ast.Import | ast.ImportFrom, frame: Frame) -> None:
    for name, imported in imports_of(node):
        frame.names[name] = scopes.value_of(frame.file.follow(imported), frame)


_HANDLERS: dict[type[ast.stmt], Callable[[Any, Frame], bool | None]] = {
    ast.AnnAssign: _annotated_assign,
    ast.Assign: _assign,
    ast.AugAssign: _augmented_assign,
    ast.ClassDef: _define_class,
    ast.Delete: _delete,
    ast.Expr: _expression,
    ast.For: _loop,
    ast.FunctionDef: _define_function,
    ast.If: _if,
    ast.Import: _import,
    ast.ImportFrom: _import,
    ast.Match: lambda node, frame: _arms(node, [*(case.body for case in node.cases), []], frame),
    ast.Return: _return,
    ast.Try: _try,
    ast.While: _loop,
    ast.With: _with,
}
