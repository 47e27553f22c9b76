"""Calls to names from outside the project: torch, NumPy, the standard library and torchstray itself."""

import ast
import re
from collections.abc import Callable
from dataclasses import replace

from torchstray.lint.classes import is_module_name, last_part
from torchstray.lint.flow import calls, containers, expressions, factories, layers, module_api, slots, tensors
from torchstray.lint.flow import torch_names as names
from torchstray.lint.flow.contents import data_in
from torchstray.lint.flow.frame import Arguments, Frame
from torchstray.lint.flow.joins import join_all
from torchstray.lint.flow.mixing import combine
from torchstray.lint.flow.trace import UseKind
from torchstray.lint.flow.values import (
    NONE,
    SOME_DIMS,
    UNKNOWN,
    Const,
    Container,
    Data,
    Instance,
    Layer,
    Partial,
    Plain,
    Storage,
    Symbol,
    Value,
    is_none,
    is_number,
    name_in,
)
from torchstray.rules.names import FORWARD_PASSES

_NUMPY_SCALARS = frozenset({"prod", "sum", "mean", "max", "min", "float32", "float64", "ceil", "floor"})
_NUMPY_ELEMENTWISE = re.compile(
    r"log(?:2|10|1p)?|exp(?:2|m1)?|sqrt|square|abs|power|sign|round|clip|m(?:in|ax)imum"
    r"|(?:arc)?(?:sin|cos|tan)h?|radians|degrees|deg2rad|rad2deg"
)


def call(dotted: str, arguments: Arguments, frame: Frame) -> Value:
    special = _SPECIAL.get(dotted)
    if special:
        return special(arguments, frame)
    name = last_part(dotted)
    if dotted.startswith("torch.distributed.") and name in names.COLLECTIVES:
        return _call_collective(arguments, frame)
    if dotted.startswith("torch."):
        return _call_torch(dotted, name, arguments, frame)
    builtin = containers.call_builtin(dotted, arguments, frame)
    if builtin is not None:
        return builtin
    if dotted.startswith(("numpy.", "scipy.", "librosa.")):
        return _call_numpy(name, arguments)
    if dotted.startswith("einops.") and name.islower():
        return tensors.call_function("view" if name != "einsum" else name, arguments, frame)
    if dotted.startswith(names.MODEL_BUILDERS) or (name == "from_pretrained" and "Model" in dotted):
        return layers.new_layer(name, True, arguments, frame)
    if is_module_name(dotted) or ("." in dotted and names.LAYER_LIKE_NAME.search(name)):
        return layers.new_layer(name, None, arguments, frame)
    if name == "__init__" and type(instance := arguments.get(0)) is Instance:
        return module_api.call(instance, name, arguments, frame)
    if dotted == "type" and type(instance := arguments.get(0)) is Instance:
        return instance.cls
    return UNKNOWN if dotted in ("print", "type") else calls.call_unknown(arguments, frame)


def _call_numpy(name: str, arguments: Arguments) -> Value:
    first = arguments.get(0)
    if name in _NUMPY_SCALARS and "axis" not in arguments.named:
        return Plain.NUMBER
    if _NUMPY_ELEMENTWISE.fullmatch(name) and not any(
        type(each) is Container or each is Plain.ARRAY for each in arguments.positional
    ):
        return Plain.NUMBER if is_number(first) else UNKNOWN
    return Plain.ARRAY


def _call_torch(dotted: str, name: str, arguments: Arguments, frame: Frame) -> Value:
    if "sparse" in dotted and any(each.tensor for each in data_in(arguments.positional, frame)):
        return tensors.call_function(name, arguments, frame)  # It is where its indices and values are.
    if name in names.FACTORIES and ".init." not in dotted and ".distributions." not in dotted:
        return factories.make_tensor(dotted, name, arguments, frame)
    if name in _TORCH_CLASSES:
        return _TORCH_CLASSES[name](arguments, frame)
    if ".distributions." in dotted and name[:1].isupper():
        return factories.make_distribution(name, arguments, frame)
    if is_module_name(dotted.removesuffix(".from_pretrained")):
        return layers.make_torch_layer(dotted, arguments, frame)
    first = arguments.get(0)
    if type(first) is Instance and is_module_name(dotted.rpartition(".")[0]):  # nn.Module.to(self, ...)
        return module_api.call(first, name, replace(arguments, positional=arguments.positional[1:]), frame)
    if name in names.LAYER_WRAPPERS and type(first) is not Data:
        return first
    if dotted.startswith("torch.optim.") and name[:1].isupper() and "lr_scheduler" not in dotted:
        if frame.run.entry in FORWARD_PASSES:
            frame.run.trace.self_trained |= frame.run.visited
        return layers.make_optimizer(arguments, frame)
    if name == "checkpoint" and arguments.positional:
        return calls.call(first, Arguments(arguments.node, arguments.positional[1:], {}, True), frame)
    if not names.TENSOR_FUNCTION.fullmatch(dotted):
        return UNKNOWN
    return tensors.call_function(name, arguments, frame)


def _call_collective(arguments: Arguments, frame: Frame) -> Value:
    """NCCL takes no CPU tensor, not even a 0-dim one. Another group may use gloo, which does."""
    if "group" not in arguments.named and "gloo" not in frame.file.source.text:
        for data in data_in(arguments.values(), frame):
            if data.tensor:
                frame.record(UseKind.SHARED, replace(data, dims=SOME_DIMS), arguments.node, Data(True, True))
    return NONE


def _getattr(arguments: Arguments, frame: Frame) -> Value:
    owner, name = arguments.get(0), name_in(arguments.get(1))
    if type(owner) is Instance and len(arguments.positional) > 2 and not is_none(arguments.get(2)):
        slots.probe(owner, name, frame)
    if "{}" in name and type(owner) is Symbol and owner.dotted == "torch":
        return (
            Symbol("torch.hann_window") if "window" in ast.unparse(arguments.node or ast.Pass()) else UNKNOWN
        )
    if "{}" in name and type(owner) is Symbol and owner.dotted == "torch.nn.init":
        return Symbol("torch.nn.init.uniform_")  # Each of them returns the tensor that it is given.
    if "{}" in name and type(owner) is not Instance:
        return UNKNOWN
    return expressions.attribute_of(owner, name, frame)


def _setattr(arguments: Arguments, frame: Frame) -> Value:
    owner, name, value = arguments.get(0), name_in(arguments.get(1)), arguments.get(2)
    if type(owner) is Instance:
        store = slots.write(owner, name, value, frame)
        store.name_node = arguments.node.args[1] if arguments.node and len(arguments.node.args) > 1 else None
    elif type(owner) is Layer:
        layers.assign(owner, name, value, frame)
    else:
        layers.mark_escaped(value)
    return NONE


def _hasattr(arguments: Arguments, frame: Frame) -> Value:
    owner = arguments.get(0)
    if type(owner) is Instance:
        slots.probe(owner, name_in(arguments.get(1)), frame)
    return Plain.NUMBER


def _copy(arguments: Arguments, frame: Frame) -> Value:
    original = arguments.get(0)
    if type(original) is Layer:
        copy = layers.new_layer(original.name, original.stateful, Arguments(arguments.node), frame)
        copy.cls, copy.moved, copy.touched = original.cls, True, True
        return copy
    if type(original) is Data and original.tensor:
        return replace(original, storage=Storage(), view=False)
    return UNKNOWN


def _memoise(arguments: Arguments, _: Frame) -> Value:
    """`lru_cache(f)` wraps `f`, and `lru_cache(maxsize=8)` is still waiting for it."""
    wrapped = arguments.get(0)
    return (
        Symbol("functools.cache")
        if wrapped is UNKNOWN or isinstance(wrapped, Const | Plain)
        else Partial(wrapped)
    )


def _named_tuple(arguments: Arguments, _: Frame) -> Value:
    fields = arguments.get(1)
    if type(fields) is Container:
        return Container("record", keys=list(fields.items))
    return Container("record", keys=[Const(name) for name in name_in(fields).replace(",", " ").split()])


def _field(arguments: Arguments, frame: Frame) -> Value:
    factory = arguments.named.get("default_factory")
    return calls.call(factory, Arguments(), frame) if factory else arguments.named.get("default", UNKNOWN)


def _reduce(arguments: Arguments, frame: Frame) -> Value:
    """`sum`, `min`, `max` and `abs`."""
    operands = data_in(arguments.positional, frame)
    if len(arguments.positional) > 1:
        return join_all(arguments.positional)
    return combine(operands, frame, arguments.node) if operands else Plain.NUMBER


def _ignore(arguments: Arguments, _: Frame) -> Value:
    owner = arguments.get(0)
    if type(owner) is Instance:
        owner.ignored.update(map(name_in, arguments.positional[1:]))
    return NONE


def _repair(arguments: Arguments, _: Frame) -> Value:
    model = arguments.get(0, "model")
    if type(model) is Instance:
        model.repaired = True
    return model


def _move(arguments: Arguments, frame: Frame) -> Value:
    thing = arguments.get(0)
    rest = replace(arguments, positional=arguments.positional[1:])
    return calls.call_method(thing, "to", rest, frame) if isinstance(thing, Data | Layer) else UNKNOWN


def _buffer_container(arguments: Arguments, frame: Frame) -> Value:
    return layers.new_layer("ParameterList", True, arguments, frame)


_Handler = Callable[[Arguments, Frame], Value]
_TORCH_CLASSES: dict[str, _Handler] = {
    "Parameter": factories.make_parameter,
    "UninitializedParameter": factories.make_parameter,
    "Buffer": lambda arguments, _: factories.make_buffer(arguments),
    "Variable": factories.make_variable,
    "device": lambda arguments, _: factories.make_device(arguments),
}
_SPECIAL: dict[str, _Handler] = {
    "getattr": _getattr,
    "setattr": _setattr,
    "hasattr": _hasattr,
    "delattr": _hasattr,
    **dict.fromkeys(("sum", "min", "max", "abs"), _reduce),
    "dataclasses.field": _field,
    "copy.deepcopy": _copy,
    "collections.namedtuple": _named_tuple,
    "functools.partial": lambda given, _: Partial(given.get(0), given.positional[1:], given.named),
    "functools.lru_cache": _memoise,
    "functools.cache": _memoise,
    "torchstray.ignore": _ignore,
    "torchstray.repair": _repair,
    "torchstray.move": _move,
    "torchstray.BufferList": _buffer_container,
    "torchstray.BufferDict": _buffer_container,
}
