"""Moves and casts, by a method or by a factory's options."""

import ast
from dataclasses import replace

from torchstray.lint.files.source import Positioned
from torchstray.lint.flow import torch_names as names
from torchstray.lint.flow.frame import Arguments, Frame
from torchstray.lint.flow.mixing import combine
from torchstray.lint.flow.trace import Origin, RememberedDevice, Slot, UseKind
from torchstray.lint.flow.values import (
    SOME_DIMS,
    UNKNOWN,
    Const,
    Data,
    Device,
    Evidence,
    Grad,
    MemberKind,
    Plain,
    Symbol,
    Value,
    is_none,
)


def with_options(data: Data, arguments: Arguments, frame: Frame) -> Data:
    """Apply a factory's `device`, `dtype` and `requires_grad` to the tensor that it has just made."""
    device = arguments.named.get("device")
    if device is not None and not is_none(device):
        data = _sent(data, device, frame, arguments.node)
    data.precise |= _is_wide(arguments.named.get("dtype"), frame)
    asked = arguments.named.get("requires_grad")
    if type(asked) is Const and asked.value is True:
        data.grad = Grad.ASKED
    return data


def _is_wide(dtype: Value | None, frame: Frame) -> bool:
    if type(dtype) is not Symbol:
        return False
    name = dtype.dotted.removeprefix("torch.")
    return name in names.WIDE_DTYPES or (name in ("float", "float32") and not frame.run.before_move)


def cast(data: Data, name: str, frame: Frame, arguments: Arguments) -> Data:
    if frame.run.before_move and name == "float":
        if not data.precise:
            return data
        return replace(combine([data], frame, None), precise=False)
    frame.record(UseKind.UPCAST, data, arguments.node)
    result = combine([data], frame, None)
    result.precise = True
    return result


def move(data: Data, name: str, arguments: Arguments, frame: Frame) -> Value:
    target = destination(name, arguments)
    if target is not None:
        return _sent(data, target, frame, arguments.node)
    dtype = arguments.named.get("dtype") or arguments.get(0)
    if name == "type" and not arguments.values():
        return Device()  # The type's name says which device it is on.
    if not (data.tensor or data.on_model_device or data.sources):
        return UNKNOWN
    if type(dtype) is Symbol and dtype.dotted.endswith("Tensor"):
        frame.record(UseKind.NEEDS_CPU, data, arguments.node)
    if type(dtype) is Symbol and dtype.dotted in ("torch.float", "torch.float32", "torch.FloatTensor"):
        return cast(data, "float", frame, arguments)
    result = combine([data], frame, None)
    result.precise |= _is_wide(dtype, frame)
    return result


def destination(name: str, arguments: Arguments) -> Value | None:
    """The device or tensor to which a call such as `to` sends its receiver. None if it only casts."""
    if name not in ("to", "type", "type_as"):
        return Device(name=name)
    target = arguments.named.get("device") or (arguments.positional[0] if arguments.positional else None)
    if target is None:
        return UNKNOWN if arguments.open else None
    if type(target) is Symbol:
        if "cuda" in target.dotted:
            return Device(name="cuda")
        return Device() if "device" in target.dotted.lower() else None
    if name == "type" and _may_be_a_tensor_type(arguments.node):
        return UNKNOWN if target is Plain.DTYPE else target
    return None if target is Plain.DTYPE or is_none(target) or _is_only_a_dtype(arguments.node) else target


def _may_be_a_tensor_type(call: ast.Call | None) -> bool:
    """What `type(dtype)` is given is often `torch.cuda.FloatTensor`, whatever its name."""
    match call:
        case ast.Call(_, [ast.Name() | ast.Attribute(ast.Name("self"))]):
            return True
    return False


def _is_only_a_dtype(call: ast.Call | None) -> bool:
    """`to(config.torch_dtype)` and `to(torch.get_default_dtype())` cast, and do not move."""
    if call is None or len(call.args) != 1 or call.keywords:
        return False
    given = call.args[0].func if isinstance(call.args[0], ast.Call) else call.args[0]
    return getattr(given, "attr", getattr(given, "id", "")).endswith("dtype")


def _sent(data: Data, target: Value, frame: Frame, node: Positioned | None) -> Data:
    name = target.name if type(target) is Device else target.value if type(target) is Const else None
    if frame.run.before_move:
        if not data.tensor:
            return replace(data, explicit_device=True) if data.argument else UNKNOWN
        # A Parameter that was made on a device is not copied by a move there.
        if name == "cpu" or (data.role is MemberKind.PARAMETER and data.explicit_device):
            return data
        result = combine([data], frame, node)
        result.made_on_cpu &= type(target) is Device and target.optional
        result.explicit_device, result.argument, result.distribution = True, data.argument, data.distribution
        return result
    frame.record(UseKind.MOVED, data, node)
    beside = target.beside if type(target) is Device else sources_of_tensor(target)
    if beside:
        return Data(True, sources=beside, dims=data.dims, conditional=True, moved=data.sources - beside)
    result = Data(data.tensor, name != "cpu", dims=data.dims, moved=data.sources | data.moved)
    result.explicit_cpu = name == "cpu"
    if (type(target) is Device and target.unknown) or (type(target) is Data and not target.on_model_device):
        result.on_model_device, result.evidence = data.on_model_device, data.evidence
    elif data.on_model_device and name != "cpu":
        data.evidence = Evidence.GUESS  # The code expects it to arrive somewhere else.
    slot = _remembering(target)
    if slot is not None:
        remembered = frame.run.trace.remembered_devices.setdefault(slot, RememberedDevice(slot))
        result.on_model_device, result.tensor, result.sources = False, True, frozenset({remembered})
        result.dims = SOME_DIMS if data.dims is None else data.dims
    return result


def sources_of_tensor(target: Value) -> frozenset[Origin]:
    return target.sources if type(target) is Data and target.tensor else frozenset()


def _remembering(target: Value) -> Slot | None:
    if type(target) is Device:
        return target.remembered
    if type(target) is Data and target.argument and not target.tensor:
        return next((source for source in target.sources if type(source) is Slot), None)
    return None
