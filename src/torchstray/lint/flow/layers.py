"""Modules seen from outside: building one, calling it, and reaching into it."""

import ast

from torchstray.lint.classes import Class, decorators_of, last_part
from torchstray.lint.flow import calls, examine, factories, module_api, scopes, slots
from torchstray.lint.flow import torch_names as names
from torchstray.lint.flow.contents import child_of, data_in, family, layers_in, leaves, register
from torchstray.lint.flow.frame import Arguments, Frame
from torchstray.lint.flow.moves import destination
from torchstray.lint.flow.tensors import escape
from torchstray.lint.flow.trace import Factory, Slot, SlotScope, Step, UseKind
from torchstray.lint.flow.values import (
    SOME_DIMS,
    UNKNOWN,
    Container,
    Data,
    Device,
    Evidence,
    Grad,
    Layer,
    MemberKind,
    Optimizer,
    Partial,
    Plain,
    Storage,
    Value,
    is_false,
    is_true,
    name_in,
    prove_tensor,
)
from torchstray.rules.names import FORWARD_PASSES, MOVES

_LISTINGS = frozenset(
    {"parameters", "buffers", "children", "modules", "values", "items"}
    | {"named_parameters", "named_children", "named_modules"}
)


def new_layer(name: str, stateful: bool | None, arguments: Arguments, frame: Frame) -> Layer:
    run = frame.run
    layer = Layer(name, frame.site(arguments.node), stateful=stateful, on_meta=run.default_device == "meta")
    layer.moved = "device" in arguments.named or arguments.open or run.default_device is not None
    if run.entry in FORWARD_PASSES and not run.before_move and not _runs_once(frame):
        run.trace.late_layers.append(layer)
    return layer


def _runs_once(frame: Frame) -> bool:
    """Whether it is memoised and has no arguments, or is a helper whose decorator may keep its result."""
    function = frame.function
    if not isinstance(function, ast.FunctionDef) or function.name in FORWARD_PASSES:
        return False
    decorators = decorators_of(function)
    if decorators & names.MEMOISERS:
        return not function.args.args
    return bool(decorators - names.PLAIN_DECORATORS)


def make_torch_layer(dotted: str, arguments: Arguments, frame: Frame) -> Layer:
    name = last_part(dotted.removesuffix(".from_pretrained"))
    layer = new_layer(
        name, _has_state(name, arguments) if dotted.startswith("torch.") else None, arguments, frame
    )
    if name in names.LAYER_CONTAINERS or name in names.PARAMETER_CONTAINERS:
        adopt(layer, arguments.values())
    elif name.endswith("Loss"):
        weights = [each for each in data_in(arguments.values(), frame) if each.tensor and each.dims != 0]
        layer.sources = frozenset().union(*(each.sources for each in weights))
        layer.stateful = layer.stateful or (bool(weights) and frame.run.before_move)
        layer.moved |= bool(weights) and all(each.explicit_device for each in weights)
    elif name.startswith("Embedding"):
        given = (
            arguments.get(0, "embeddings")
            if dotted.endswith("pretrained")
            else arguments.named.get("_weight")
        )
        factories.note_tie(given or UNKNOWN, layer, frame)
    return layer


def _has_state(name: str, arguments: Arguments) -> bool | None:
    if name in names.LAYER_CONTAINERS or name == "Module":
        return None
    if name.startswith("InstanceNorm"):
        return is_true(arguments.named.get("affine")) or is_true(arguments.named.get("track_running_stats"))
    affine = arguments.named.get("elementwise_affine") or arguments.named.get("affine")
    if affine is not None and not is_true(affine) and "BatchNorm" not in name:
        return False if is_false(affine) else None
    return bool(names.STATEFUL_LAYER.search(name))


def adopt(parent: Layer, values: list[Value]) -> None:
    """Put layers, Parameters or containers of them into one of torch's containers."""
    for value in values:
        if parent.name in names.PARAMETER_CONTAINERS:
            for item in value.items if type(value) is Container else [value]:
                if type(item) is Data and item.storage:
                    item.storage.role = MemberKind.PARAMETER
        for child in layers_in(value):
            parent.parts.append(child)
            child.adopted = True
            parent.stateful = parent.stateful or child.stateful or None
            if parent.registered:
                register(child)


def make_project_layer(cls: Class, arguments: Arguments, frame: Frame) -> Layer:
    layer = new_layer(cls.name, None, arguments, frame)
    layer.cls = cls
    if not frame.run.before_move and any(_is_on_device(value) for value in arguments.values()):
        layer.moved = layer.touched = True  # Its state may be no more than what it is given.
    for value in arguments.values():
        if type(value) is Layer:
            layer.parts.append(value)
            value.adopted = True
        else:
            mark_escaped(value)
    frame.run.trace.constructions[cls].append((layer, arguments))
    return layer


def _is_on_device(value: Value) -> bool:
    return any(type(leaf) is Layer or (type(leaf) is Data and leaf.on_model_device) for leaf in leaves(value))


def mark_escaped(value: Value) -> None:
    if type(value) is Container or type(value) is Layer:
        value.escaped = True


def call_layer(layer: Layer, arguments: Arguments, frame: Frame, method: str = "forward") -> Value:
    run = frame.run
    if layer.site or layer.parts:
        for part in family(layer) if not layer.registered else (layer,):
            part.called_at = part.called_at or frame.site(arguments.node)
    if layer.holder and not run.before_move:
        layer.holder.called_at = layer.holder.called_at or frame.site(arguments.node)
    from_torch = layer.cls is None and layer.stateful is not None
    if from_torch and method == "forward" and not layer.name.endswith(("LSTM", "GRU", "RNN")):
        prove_tensor(arguments.get(0))
    if layer.name.endswith("Loss") and from_torch:
        prove_tensor(arguments.get(1))
    if run.before_move:
        note_step(layer, "call", arguments, frame)
        if run.entry == "__init__" and method not in FORWARD_PASSES and not layer.moved:
            run.trace.called_by_constructors.add(method)
        if layer.moved:
            run.trace.layer_inputs.update(data_in(arguments.values(), frame))
        given = any(each.tensor for each in data_in(arguments.values(), frame))
        if layer.cls and method != "forward" and given:
            return calls.call_method(examine.instance_of(layer.cls, run.trace), method, arguments, frame)
        return Data(from_torch and method == "forward", dims=None) if arguments.positional else UNKNOWN
    operands = data_in(arguments.values(), frame)
    strays = [each for each in operands if each.sources and each.dims != 0]
    if layer.cls and any(each.tensor for each in strays):
        return calls.call_method(examine.instance_of(layer.cls, run.trace), method, arguments, frame)
    result = _apply_layer(layer, operands, strays, arguments, frame)
    return (_stray_output(layer.cls, frame) if layer.cls and method == "forward" else None) or result


def _stray_output(cls: Class, frame: Frame) -> Value | None:
    """What a child of this file returns, if it made that on the CPU. Its parent may move it or not."""
    trace = frame.run.trace
    output = examine.instance_of(cls, trace).output if cls.file is trace.file else None
    for data in data_in([output], frame) if output else ():
        if not data.conditional and any(type(source) is Factory for source in data.sources):
            trace.consumed.add(cls)
            return output
    return None


def _apply_layer(
    layer: Layer, operands: list[Data], strays: list[Data], arguments: Arguments, frame: Frame
) -> Value:
    on_device = bool(layer.stateful) and (layer.registered or layer.moved)
    partner = (
        Data(True, True) if on_device else next((each for each in operands if each.on_model_device), None)
    )
    if partner is None:
        if layer.stateful is False and operands:
            return Data(True, sources=operands[0].sources, dims=operands[0].dims)
        return Data(on_model_device=layer.registered and not strays, evidence=Evidence.INPUT)
    seen = layer.cls is None and layer.stateful is not None and layer.name != "CTCLoss"
    if seen and any(part.cls for part in layer.parts) and layer.name not in names.LAYER_CONTAINERS:
        strays = [
            each for each in strays if each is operands[0]
        ]  # On some paths, it is the project's own layer.
    for stray in strays:
        frame.record(UseKind.MIXED if seen else UseKind.COMBINED, stray, arguments.node, partner)
    frame.record(UseKind.MIXED, Data(True, sources=layer.sources, dims=1), arguments.node, partner)
    is_tensor = seen or layer.name == "Sequential"
    return Data(is_tensor or partner.tensor, True, evidence=partner.evidence, mixed=not is_tensor)


def call_method(layer: Layer, name: str, arguments: Arguments, frame: Frame) -> Value:
    note_step(layer, _verb(name, arguments), arguments, frame)
    if name in names.RETURN_THE_LAYER:
        for part in family(layer):
            part.moved |= name in ("to", "cuda", "type")
            part.frozen |= name == "eval" or (name == "requires_grad_" and is_false(arguments.get(0)))
        if name in ("to", "cuda"):
            layer.sources = frozenset()
        return layer
    if name in ("append", "extend", "insert", "add_module", "register_module", "update"):
        adopt(layer, arguments.positional)
        return layer
    if name in _LISTINGS:
        return Container("iterator", [_listed(layer, name, frame)])
    if name == "forward" or (layer.cls and name in layer.cls.members):
        return call_layer(layer, arguments, frame, name)
    if name == "register_parameter":
        factories.forget_ties(frame, lambda storage: storage.layer is layer)
    if name == "register_buffer":
        # Whatever is assigned to this name later stays registered.
        layer.extras[name_in(arguments.get(0))] = Slot("", SlotScope.EXTRA)
    if name.endswith("_hook"):
        module_api.keep_hook(arguments, frame)
    return escape(arguments, frame)


def _listed(layer: Layer, method: str, frame: Frame) -> Value:
    """Any element of what a method such as `parameters` or `named_children` gives."""
    what = method.removeprefix("named_")
    if what == "parameters" and "param" in getattr(frame.function, "name", ""):
        _mark_optimized(layer)
    state = {"parameters": "weight", "buffers": "running_mean"}.get(what)
    element = state_of(layer, state, frame) if state else child_of(layer)
    is_named = method == "items" or what != method
    return Container("tuple", [Plain.TEXT, element], exact=True) if is_named else element


def _verb(name: str, arguments: Arguments) -> str:
    if name == "load_state_dict" and is_true(arguments.named.get("assign")):
        return "assign"
    if name in MOVES:
        target = destination(name, arguments)
        named = target.name if type(target) is Device else getattr(target, "value", None)
        return "cast" if target is None else "cpu" if named == "cpu" else "to"
    return name


def note_step(subject: Layer | Optimizer, verb: str, arguments: Arguments | None, frame: Frame) -> None:
    run = frame.run
    if run.before_move:
        run.has_moved |= verb == "to"
        run.trace.steps.append(
            Step(subject, verb, frame.site(arguments.node if arguments else None), run.branch)
        )


def state_of(layer: Layer, name: str, frame: Frame) -> Data:
    """A weight or running statistic of one of torch's layers."""
    role = MemberKind.BUFFER if name in names.LAYER_BUFFERS else MemberKind.PARAMETER
    storage = Storage(role, layer=layer)
    grad = Grad.ASKED if role is MemberKind.PARAMETER else None
    state = Data(True, not frame.run.before_move, dims=SOME_DIMS, role=role, grad=grad, storage=storage)
    state.made_on_cpu = frame.run.before_move and layer.site is not None and not layer.moved
    return state


def attribute(layer: Layer, name: str, frame: Frame) -> Value:
    if layer.on_meta:
        note_step(layer, "inspect", None, frame)
    if name == "forward":
        return Partial(layer)
    if name in layer.extras:
        return scopes.read_slot(layer.extras[name], frame)
    if layer.cls and layer.cls.file is frame.run.trace.file:
        instance = examine.instance_of(layer.cls, frame.run.trace)
        if name in instance.slots or name in layer.cls.members:
            return slots.read(instance, name, frame)
    if name in names.LAYER_PARAMETERS or name in names.LAYER_BUFFERS:
        return state_of(layer, name, frame)
    if name in ("device", "dtype"):
        return Device() if name == "device" else Plain.DTYPE
    return UNKNOWN


def assign(layer: Layer, name: str, value: Value, frame: Frame) -> None:
    """`layer.name = value`, or `layer[name] = value`."""
    layer.touched = True
    factories.forget_ties(frame, lambda storage: storage.layer is layer)
    adopt(layer, [value] if type(value) is not Container else [])
    if type(value) is Layer and value.site and value.stateful:
        note_step(layer, "replace", None, frame)
    elif layer.on_meta:
        note_step(layer, "inspect", None, frame)
    if type(value) is Data and value.role and value.storage:
        value.storage.role = value.role
        if value.role is MemberKind.BUFFER and value.storage.layer not in (None, layer):
            value.storage.written = True  # A layer updates its own running statistics.
            factories.note_tie(value, layer, frame)
    elif type(value) is Data and name and (value.moved or (value.tensor and frame.run.before_move)):
        _hang(layer, name, value, frame)


def _hang(layer: Layer, name: str, value: Data, frame: Frame) -> None:
    """Assign a tensor to an attribute of a layer from outside."""
    trace = frame.run.trace
    if layer.cls and layer.cls.file is trace.file:
        slots.write(examine.instance_of(layer.cls, trace), name, value, frame)
    elif name in layer.extras:
        layer.extras[name].stores.append(frame.store(value))
    elif layer.cls is None and layer.site and name not in names.LAYER_PARAMETERS | names.LAYER_BUFFERS:
        slot = Slot(name, SlotScope.EXTRA, stores=[frame.store(value)])
        layer.extras[name] = trace.statics[frame.statement] = slot


def make_optimizer(arguments: Arguments, frame: Frame) -> Optimizer:
    given = data_in([arguments.get(0, "params")], frame, depth=4)
    layers = [each.storage.layer for each in given if each.storage and each.storage.layer]
    for each in given:
        if each.storage:
            each.storage.optimized = True
    for layer in layers:
        _mark_optimized(layer)
    optimizer = Optimizer(layers)
    note_step(optimizer, "optimize", arguments, frame)
    return optimizer


def _mark_optimized(layer: Layer) -> None:
    for part in family(layer.whole or layer):
        part.optimized = True
