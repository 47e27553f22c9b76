"""Calls: finding what is called, and stepping into it where its source is at hand."""

import ast
import re
from dataclasses import replace

from torchstray.lint.classes import Class, decorators_of, resolve_expression
from torchstray.lint.flow import (
    containers,
    expressions,
    factories,
    layers,
    libraries,
    module_api,
    signatures,
    slots,
    statements,
    tensors,
)
from torchstray.lint.flow import torch_names as names
from torchstray.lint.flow.contents import data_in, element_of, items_of, leaves, mentions_device, read_from
from torchstray.lint.flow.frame import Arguments, Frame
from torchstray.lint.flow.joins import join_all
from torchstray.lint.flow.trace import Slot, SlotScope, UseKind
from torchstray.lint.flow.values import (
    NONE,
    UNKNOWN,
    Const,
    Container,
    Data,
    Function,
    Instance,
    Layer,
    Optimizer,
    Partial,
    Plain,
    Symbol,
    Value,
    guessed_input,
    is_text,
)
from torchstray.lint.project import Definition

_MAX_DEPTH = 7
_MOVER_NAME = re.compile(r"device|cuda|gpu|move|(?:^|_)to(?:_|$)", re.IGNORECASE)
_MOVES = re.compile(r"\.(?:to|cuda)\(")
_ASKS_FOR_THE_TYPE = re.compile(r"\b(?:isinstance|is_tensor|hasattr)\(")


def evaluate_call(node: ast.Call, frame: Frame) -> Value:
    callee = node.func
    if type(callee) is not ast.Attribute:
        return call(expressions.evaluate(callee, frame), evaluate_arguments(node, frame), frame)
    base = callee.value
    if type(base) is ast.Call and type(base.func) is ast.Name and base.func.id == "super":
        return _call_super(callee.attr, evaluate_arguments(node, frame), frame)
    return call_method(expressions.evaluate(base, frame), callee.attr, evaluate_arguments(node, frame), frame)


def evaluate_arguments(node: ast.Call, frame: Frame) -> Arguments:
    arguments = Arguments(node, [], {})
    for each in node.args:
        if type(each) is not ast.Starred:
            arguments.positional.append(expressions.evaluate(each, frame))
            continue
        spread = expressions.evaluate(each.value, frame)
        arguments.positional += (
            items_of(spread, frame) if type(spread) is Container else [element_of(spread, frame)]
        )
        arguments.open |= not (type(spread) is Container and spread.exact)
    for keyword in node.keywords:
        value = expressions.evaluate(keyword.value, frame)
        if keyword.arg:
            arguments.named[keyword.arg] = value
        elif type(value) is Container and value.exact and all(type(key) is Const for key in value.keys):
            keys = (str(getattr(key, "value", "")) for key in value.keys)
            arguments.named.update(zip(keys, items_of(value, frame), strict=False))
        else:
            arguments.open = True
    return arguments


def call(callee: Value, arguments: Arguments, frame: Frame) -> Value:
    if type(callee) is Symbol:
        return libraries.call(callee.dotted, arguments, frame)
    if type(callee) is Layer:
        return layers.call_layer(callee, arguments, frame)
    if type(callee) is Function:
        return call_function(callee, arguments, frame)
    if type(callee) is Class:
        return _construct(callee, arguments, frame)
    if type(callee) is Instance:
        return call_method(
            callee, "__call__" if "__call__" in callee.cls.members else "forward", arguments, frame
        )
    if type(callee) is Partial:
        return _call_partial(callee, arguments, frame)
    if type(callee) is Data and callee.distribution:
        return factories.call_distribution(callee, "__call__", arguments, frame)
    if type(callee) is Container and callee.kind == "record":  # The class that `namedtuple` returned.
        keys = callee.keys[: len(arguments.positional)] + [Const(name) for name in arguments.named]
        return Container("record", list(arguments.values()), keys, exact=True)
    return call_unknown(arguments, frame)


def call_unknown(arguments: Arguments, frame: Frame) -> Value:
    for value in arguments.values():
        if (type(value) is Layer and value.on_meta) or type(value) is Optimizer:
            layers.note_step(value, "inspect", arguments, frame)
        layers.mark_escaped(value)
    return tensors.escape(arguments, frame)


def _call_partial(partial: Partial, arguments: Arguments, frame: Frame) -> Value:
    def kept(value: Value) -> Value:
        return value if type(value) is Const else read_from(partial.holder, value, frame)

    positional = [*map(kept, partial.positional), *arguments.positional]
    named = {name: kept(value) for name, value in partial.named.items()} | arguments.named
    return call(kept(partial.target), Arguments(arguments.node, positional, named, arguments.open), frame)


def call_method(receiver: Value, name: str, arguments: Arguments, frame: Frame) -> Value:
    if type(receiver) is Data:
        return _call_on_data(receiver, name, arguments, frame)
    if type(receiver) is Instance and not slots.has(receiver, name):
        return module_api.call(receiver, name, arguments, frame)
    if type(receiver) is Layer:
        return layers.call_method(receiver, name, arguments, frame)
    if type(receiver) is Container and receiver.kind != "record":
        return containers.call_method(receiver, name, arguments, frame)
    if type(receiver) is Optimizer:
        layers.note_step(receiver, name, arguments, frame)
        return UNKNOWN
    if type(receiver) is Class and name == "apply" and "forward" in receiver.members:  # An autograd Function.
        with_context = replace(arguments, positional=[UNKNOWN, *arguments.positional])
        return call(expressions.attribute_of(receiver, "forward", frame), with_context, frame)
    if is_text(receiver):
        return receiver if name == "format" else UNKNOWN
    if receiver is Plain.ARRAY:
        return Plain.NUMBER if name in names.REDUCTIONS or name == "item" else receiver
    return call(expressions.attribute_of(receiver, name, frame), arguments, frame)


def _call_on_data(receiver: Data, name: str, arguments: Arguments, frame: Frame) -> Value:
    if receiver.distribution and name not in names.MOVES:
        return factories.call_distribution(receiver, name, arguments, frame)
    if not receiver.tensor and frame.run.before_move:
        call_unknown(arguments, frame)
    return tensors.call_method(receiver, name, arguments, frame)


def _call_super(name: str, arguments: Arguments, frame: Frame) -> Value:
    instance = frame.receiver
    if type(instance) is not Instance or frame.owner is None:
        return call_unknown(arguments, frame)
    member = instance.cls.inherited(name, frame.owner)
    if member is None:
        return module_api.call(instance, name, arguments, frame)
    result = call(slots.read_member(member, instance, frame), arguments, frame)
    if name == "__init__" and instance.initialised is None:
        instance.initialised = frame.site()
    return result


def _construct(cls: Class, arguments: Arguments, frame: Frame) -> Value:
    if cls.is_module:
        return layers.make_project_layer(cls, arguments, frame)
    if cls.is_distribution:
        return factories.make_distribution(cls.name, arguments, frame)
    if cls.file is not frame.run.trace.file and not _worth_following(
        cls.file.source.lines_of(cls.node), arguments, frame
    ):
        return call_unknown(arguments, frame)
    if any(base.endswith("NamedTuple") for base in cls.foreign_bases) and not cls.members:
        return call(Container("record", keys=[Const(name) for name in cls.fields]), arguments, frame)
    instance = Instance(cls)
    if "__init__" in cls.members:
        call_method(instance, "__init__", arguments, frame)
    elif cls.fields and not cls.has_unknown_base:
        for name, value in (*zip(cls.fields, arguments.positional, strict=False), *arguments.named.items()):
            slots.write(instance, name, value, frame)
        if "__post_init__" in cls.members:
            call_method(instance, "__post_init__", Arguments(), frame)
    else:
        return call_unknown(arguments, frame)
    return instance


def _worth_following(text: str, arguments: Arguments, frame: Frame) -> bool:
    """Whether code in another file can matter: it builds something of torch's, or is given a suspect."""
    if frame.run.before_move:
        if "torch." in text or "nn." in text:
            return True
        return any(
            type(leaf) in (Layer, Instance) or getattr(leaf, "tensor", False) for leaf in _given(arguments)
        )
    if any(each.tensor and each.sources for each in data_in(arguments.values(), frame)):
        return True
    return names.FACTORY_CALL.search(text) is not None


def _given(arguments: Arguments) -> list[Value]:
    return [leaf for value in arguments.values() for leaf in leaves(value, 1)]


def call_function(function: Function, arguments: Arguments, caller: Frame) -> Value:
    run, node = caller.run, function.node
    if node in run.stack or len(run.stack) >= _MAX_DEPTH or run.calls_left <= 0:
        return call_unknown(arguments, caller)
    if not run.before_move and run.stack and _moves_whatever_it_is_given(function):
        return _moved(arguments, caller)
    foreign = function.file is not run.trace.file and function.owner is None and type(node) is not ast.Lambda
    if foreign and not _worth_following(function.file.source.lines_of(node), arguments, caller):
        return call_unknown(arguments, caller)
    decorators = set() if isinstance(node, ast.Lambda) or not node.decorator_list else decorators_of(node)
    statement = caller.statement if isinstance(node, ast.Lambda) else node
    frame = Frame(run, function.file, statement, node, function.owner, function.receiver)
    frame.closure, frame.holder = function.closure, function.holder or caller.holder
    no_grad, run.no_grad = run.no_grad, run.no_grad or "no_grad" in decorators
    default_device = run.default_device
    if decorators and _decorator_sets_device(function):
        run.default_device = "some"
    run.calls_left -= 1
    run.visited.add(node)
    run.stack.append(node)
    signatures.bind(function, arguments, frame)
    frame.receiver = frame.receiver or frame.names.get("self")
    if isinstance(node, ast.Lambda):
        frame.results.append(expressions.evaluate(node.body, frame))
    elif statements.execute(node.body, frame):
        frame.results.append(NONE)
    run.stack.pop()
    run.no_grad, run.default_device = no_grad, default_device
    result = join_all(frame.results)
    if not run.stack and run.entry == "forward" and type(function.receiver) is Instance:
        function.receiver.output = result
    if decorators & names.MEMOISERS and not isinstance(node, ast.Lambda):
        frame.statement = node
        return _memoised(node.name, result, arguments, frame)
    return UNKNOWN if result is NONE and function.owner else result


def _moves_whatever_it_is_given(function: Function) -> bool:
    """Whether it is like `to_device(batch, device)`, which moves the tensors in any structure."""
    name = getattr(function.node, "name", "")
    if not _MOVER_NAME.search(name):
        return False
    text = function.file.source.lines_of(function.node)
    return _MOVES.search(text) is not None and _ASKS_FOR_THE_TYPE.search(text) is not None


def _moved(arguments: Arguments, frame: Frame) -> Value:
    for value in arguments.values():
        for data in data_in([value], frame, depth=4):
            frame.record(UseKind.MOVED, data, arguments.node)
        if type(value) is Container and value.holder is None:  # It may move the items in place.
            value.items = [guessed_input() for _ in value.items]
    result = guessed_input()
    result.moved = frozenset().union(*(each.sources for each in data_in(arguments.values(), frame)))
    return result


def _decorator_sets_device(function: Function) -> bool:
    """Whether a decorator of this file runs the function under `with torch.device(...)`."""
    source = function.file.source
    if "with torch.device(" not in source.text:
        return False
    found = (resolve_expression(function.file, each) for each in getattr(function.node, "decorator_list", ()))
    return any(
        isinstance(each, Definition) and "with torch.device(" in each.file.source.lines_of(each.node)
        for each in found
    )


def _memoised(name: str, result: Value, arguments: Arguments, frame: Frame) -> Value:
    """What a later call gets from the cache, unless the device or a tensor is part of the key."""
    keyed = any(
        mentions_device(each) or getattr(each, "on_model_device", False) for each in arguments.values()
    )
    if keyed or frame.run.before_move or not any(getattr(leaf, "tensor", False) for leaf in leaves(result)):
        return result
    statics = frame.run.trace.statics
    if frame.statement not in statics:
        statics[frame.statement] = Slot(name, SlotScope.MEMO, stores=[frame.store(result)])
    kept = replace(result, holder=None) if type(result) is Container else result
    return read_from(statics[frame.statement], kept, frame)
