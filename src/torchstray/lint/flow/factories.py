"""Calls that make a tensor, a Parameter or a distribution."""

import ast
from collections.abc import Callable
from dataclasses import replace

from torchstray.lint.flow import tensors
from torchstray.lint.flow import torch_names as names
from torchstray.lint.flow.contents import data_in, follows_moves
from torchstray.lint.flow.frame import Arguments, Frame
from torchstray.lint.flow.mixing import combine
from torchstray.lint.flow.moves import with_options
from torchstray.lint.flow.trace import Factory, Slot, Tie
from torchstray.lint.flow.values import (
    SOME_DIMS,
    UNKNOWN,
    Const,
    Container,
    Data,
    Device,
    Grad,
    Instance,
    Layer,
    MemberKind,
    Plain,
    Storage,
    Value,
    is_false,
    is_none,
    is_number,
)
from torchstray.rules.names import FORWARD_PASSES

# These keep the very tensors that they are given. The others also keep views or normalised copies.
_KEEP_THEIR_ARGUMENTS = frozenset({"Normal", "Laplace", "Uniform", "Cauchy", "Independent", "Bernoulli"})


def make_tensor(dotted: str, name: str, arguments: Arguments, frame: Frame) -> Value:
    first = arguments.get(0, "data")
    if name == "normal" and "size" not in arguments.named and len(arguments.positional) < 3:
        return tensors.call_function(name, arguments, frame)
    values = arguments.get(1, "values")
    if (
        name == "sparse_coo_tensor"
        and type(values) is Data
        and not values.sources
        and not frame.run.before_move
    ):
        # It is made where its values are.
        return with_options(replace(combine([values], frame, None), tensor=True), arguments, frame)
    if name in names.CONVERTERS and type(first) is Data and (first.tensor or first.on_model_device):
        # A tensor stays on its device, and an argument may be one.
        kept = combine([first], frame, None)
        return with_options(
            replace(kept, tensor=True, grad=None, on_model_device=first.tensor and kept.on_model_device),
            arguments,
            frame,
        )
    data = Data(True, dims=_dims(name, arguments), storage=Storage(), precise=name == "DoubleTensor")
    data.empty = _is_empty(name, arguments)
    # `torch.Tensor(x)` is `x` itself if that is a tensor.
    data.conditional = name == "Tensor" and type(first) is Data and first.on_model_device
    if "out" in arguments.named or (name in names.LEGACY_CONSTRUCTORS and _is_placed_tensor(first)):
        return Data(True)
    if dotted.startswith("torch.cuda.") or arguments.open or frame.run.default_device:
        data.explicit_device, data.on_model_device = True, not frame.run.before_move
        # `**factory_kwargs` and `*shape` look alike from here, but only the first can carry a device.
        if _only_star_arguments(arguments) and not dotted.startswith("torch.cuda."):
            data.explicit_device = data.on_model_device = bool(frame.run.default_device)
    device = arguments.named.get("device")
    # What is unknown may be a tensor, which keeps its device.
    may_keep = name in names.CONVERTERS and type(first) is Data and not (first.argument and name == "tensor")
    if not (data.on_model_device or may_keep) and (device is None or is_none(device)):
        on_default_device(data, name, arguments, frame)
    data.made_on_cpu = frame.run.before_move and not data.explicit_device
    return with_options(data, arguments, frame)


def _is_placed_tensor(value: Value) -> bool:
    return type(value) is Data and value.tensor and value.on_model_device and value.dims != 0


def _is_empty(name: str, arguments: Arguments) -> bool:
    """`torch.Tensor()`, `torch.tensor([])`, `torch.empty(0)` and `torch.zeros((batch, 0))` are."""
    sizes = arguments.positional
    first = sizes[0] if sizes else None
    if name in names.SIZED_FACTORIES:
        sizes = first.items if type(first) is Container else sizes
    elif type(first) is Container:
        return first.exact and not first.items
    elif name not in names.LEGACY_CONSTRUCTORS:
        return False
    elif first is None:
        return not (arguments.named or arguments.open)
    return any(type(size) is Const and size.value == 0 for size in sizes) and _has_literal_zero(
        arguments.node
    )


def _has_literal_zero(node: ast.Call | None) -> bool:
    """A variable that is 0 here may be a counter, which a loop goes on to raise."""
    return node is not None and any(getattr(each, "value", None) == 0 for each in ast.walk(node))


def _only_star_arguments(arguments: Arguments) -> bool:
    return arguments.node is not None and all(keyword.arg for keyword in arguments.node.keywords)


def on_default_device(data: Data, name: str, arguments: Arguments, frame: Frame) -> None:
    """Trace a tensor that is made after the move to the call that makes it."""
    node = arguments.node
    if frame.run.before_move or node is None:
        return
    factories = frame.run.trace.factories
    if node not in factories:
        takes_device = name in names.FACTORIES - names.LEGACY_CONSTRUCTORS - {"from_numpy", "frombuffer"}
        neighbours = _neighbours(node, frame)
        factories[node] = Factory(frame.file, node, name, data.dims, takes_device, neighbours, data.empty)
    data.sources = frozenset({factories[node]})


def _neighbours(node: ast.Call, frame: Frame) -> list[tuple[str, Data]]:
    named = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
    local = [
        (name, value) for name, value in frame.names.items() if type(value) is Data and value.on_model_device
    ]
    found = sorted(local, key=lambda pair: pair[0] not in named)
    instance = frame.names.get("self")
    if type(instance) is Instance and instance.cls.is_module:
        for slot in instance.slots.values():
            store = slot.stores[0] if slot.stores else None
            if store and store.role and not store.branch and slot.name.isidentifier():
                if type(store.value) is Data:
                    found.append((f"self.{slot.name}", store.value))
                elif getattr(store.value, "stateful", False):
                    found.append(("next(self.parameters())", Data(True)))
    return found


def _dims(name: str, arguments: Arguments) -> int | None:
    if name in names.FACTORY_DIMS:
        return names.FACTORY_DIMS[name]
    if name in names.CONVERTERS:
        dims = _nesting(arguments.get(0, "data"))
        return 0 if dims is None and _converts_a_number(arguments.node) else dims
    shape = arguments.named.get("size")
    if shape is None and name in names.SHAPE_POSITIONS and arguments.positional:
        shape = arguments.get(names.SHAPE_POSITIONS[name])
    elif shape is None and arguments.positional:
        if all(map(is_number, arguments.positional)) and not arguments.open:
            return len(arguments.positional)
        if name in names.LEGACY_CONSTRUCTORS:
            return _nesting(arguments.positional[0]) or SOME_DIMS
        shape = arguments.positional[0] if len(arguments.positional) == 1 else None
    return len(shape.items) if type(shape) is Container and shape.exact else SOME_DIMS


def _converts_a_number(call: ast.Call | None) -> bool:
    """`torch.tensor(settings[0])` and `torch.tensor(head_dim)` most often do."""
    match call:
        case ast.Call(_, [ast.Subscript(_, ast.Constant(int())), *_]):
            return True
        case ast.Call(_, [ast.Name(name) | ast.Attribute(attr=name), *_]):
            return name.rpartition("_")[2] in ("dim", "channels", "heads", "len", "length", "classes")
    return False


def _nesting(value: Value, depth: int = 4) -> int | None:
    if is_number(value):
        return 0
    if type(value) is not Container:
        return SOME_DIMS if value is Plain.ARRAY else None
    inner = _nesting(value.items[0], depth - 1) if value.items and depth else 0
    return SOME_DIMS if inner is None or inner >= SOME_DIMS else inner + 1


def make_parameter(arguments: Arguments, frame: Frame) -> Data:
    inner = arguments.get(0, "data")
    trainable = not is_false(arguments.get(1, "requires_grad"))
    result = Data(True, role=MemberKind.PARAMETER, grad=Grad.ASKED if trainable else None, storage=Storage())
    if type(inner) is Data:
        result.dims, result.sources, result.on_model_device = inner.dims, inner.sources, inner.on_model_device
        result.made_on_cpu, result.explicit_device = inner.made_on_cpu, inner.explicit_device
        result.empty = inner.empty
        note_tie(inner, None, frame)
        if (
            trainable
            and inner.on_model_device
            and frame.run.entry in FORWARD_PASSES
            and _is_random(arguments.node)
        ):
            site = frame.site(arguments.node)
            frame.run.trace.late_layers.append(
                Layer("Parameter", site, stateful=True, moved=True, called_at=site)
            )
    return result


def _is_random(node: ast.Call | None) -> bool:
    """One that is made from given values may only be a way to hand a fixed kernel to a layer."""
    return node is not None and "torch.rand" in ast.unparse(node)


def note_tie(original: Value, copy: Layer | Slot | None, frame: Frame) -> None:
    """Record that a new registered tensor is made over the memory of `original`, if that is registered."""
    if type(original) is Data and original.storage and original.storage.role and frame.run.before_move:
        frame.run.trace.ties.append(Tie(frame.site(), original, frame.receiver, copy))


def forget_ties(frame: Frame, is_replaced: Callable[[Storage], bool]) -> None:
    """Drop the ties of this statement whose new tensor takes the place of the original."""
    ties = frame.run.trace.ties
    if ties and ties[-1].site.node is frame.statement:
        storage = ties[-1].original.storage
        if storage and is_replaced(storage):
            ties.pop()


def make_buffer(arguments: Arguments) -> Data:
    inner = arguments.get(0, "data")
    return replace(inner if type(inner) is Data else UNKNOWN, tensor=True, role=MemberKind.BUFFER)


def make_variable(arguments: Arguments, frame: Frame) -> Value:
    """`torch.autograd.Variable`, which only sets `requires_grad`."""
    inner = arguments.get(0)
    if type(inner) is not Data:
        return UNKNOWN
    return with_options(replace(inner, tensor=True, role=None), arguments, frame)


def make_distribution(name: str, arguments: Arguments, frame: Frame) -> Data:
    if arguments.node:
        frame.run.trace.distributions[arguments.node] = arguments
    given = [value for key, value in arguments.named.items() if key not in ("validate_args", "event_dim")]
    values = arguments.positional[:1] if name == "Independent" else arguments.positional + given
    operands = data_in(values, frame)
    known = [each for each in operands if each.tensor]
    if (
        frame.run.before_move
        and known
        and all(map(follows_moves, operands))
        and name in _KEEP_THEIR_ARGUMENTS
    ):
        return replace(known[0], distribution=True)
    if not operands and name.endswith("Transform"):
        return UNKNOWN
    result = replace(combine(operands, frame, arguments.node), tensor=True, distribution=True)
    if not operands:
        result.dims, result.made_on_cpu = 0, frame.run.before_move
    return result


def call_distribution(data: Data, name: str, arguments: Arguments, frame: Frame) -> Value:
    if name in ("sample", "rsample", "sample_n", "expand"):
        shaped = bool(arguments.values())
        result = Data(
            True, data.on_model_device, data.sources, SOME_DIMS if shaped else data.dims, storage=Storage()
        )
        result.distribution, result.made_on_cpu = name == "expand", data.made_on_cpu
        if data.dims == 0 and not (data.on_model_device or data.sources or result.distribution):
            on_default_device(result, name, arguments, frame)
        return result
    return combine([data, *data_in(arguments.values(), frame)], frame, arguments.node)


def make_device(arguments: Arguments) -> Device:
    given = arguments.get(0)
    if type(given) is Device:
        return given
    name = getattr(given, "value", None)
    return Device(name=name if isinstance(name, str) else None)
