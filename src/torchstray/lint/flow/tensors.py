"""The functions, methods, attributes and indexing of tensors."""

import ast
from dataclasses import replace

from torchstray.lint.flow import factories
from torchstray.lint.flow import torch_names as names
from torchstray.lint.flow.contents import data_in, fewer_dims
from torchstray.lint.flow.frame import Arguments, Frame
from torchstray.lint.flow.mixing import combine
from torchstray.lint.flow.moves import cast, move, sources_of_tensor, with_options
from torchstray.lint.flow.trace import UseKind
from torchstray.lint.flow.values import (
    SOME_DIMS,
    UNKNOWN,
    Container,
    Data,
    Device,
    Evidence,
    Grad,
    Plain,
    Storage,
    Symbol,
    Value,
    guessed_input,
    is_false,
    is_none,
    is_number,
    is_text,
    prove_tensor,
)


def call_function(name: str, arguments: Arguments, frame: Frame) -> Value:
    """`torch.name(...)` or `F.name(...)`, for anything but a factory."""
    first = arguments.get(0, "input")
    if type(first) is Data and first is not UNKNOWN and (first.on_model_device or not first.sources):
        prove_tensor(first)
    if name.endswith(("_loss", "_entropy", "_with_logits")):
        prove_tensor(arguments.get(1, "target"))
    if name.endswith("_like") and type(first) is Data:
        return _like(first, arguments, frame)
    if name.endswith("_") and type(first) is Data and frame.run.before_move:
        return first
    result = _operate(name, arguments.positional, arguments, frame, UseKind.COMBINED)
    result = Data(True) if result is UNKNOWN else result
    prove_tensor(result)
    return result


def _like(model: Data, arguments: Arguments, frame: Frame) -> Data:
    result = Data(
        True,
        model.on_model_device,
        model.sources,
        model.dims,
        storage=Storage(),
        explicit_device=model.explicit_device,
    )
    result.conditional, result.evidence = model.conditional, model.evidence
    result.made_on_cpu = model.made_on_cpu
    return with_options(result, arguments, frame)


def _operate(
    name: str,
    positional: list[Value],
    arguments: Arguments,
    frame: Frame,
    otherwise: UseKind = UseKind.PASSED,
) -> Value:
    """`otherwise` is the use that a mix counts as, unless `name` is known to refuse it."""
    strict = name in names.NEED_TENSORS
    if name in ("pack_padded_sequence", "tensor_split"):
        for indices in data_in(positional[1:2], frame):
            frame.record(UseKind.NEEDS_CPU, indices, arguments.node)
    if name in names.HOST_ARGUMENTS:
        operands = data_in(positional[:1], frame)
    elif strict:
        # What follows the operands is a dimension, a stride or a padding.
        count = {"einsum": len(positional), "gather": 3, "index_select": 3, "cat": 1, "stack": 1}.get(name, 2)
        tensors = [each for each in data_in(arguments.values(), frame) if each.tensor]
        by_position = [each for i, each in enumerate(positional[:count]) if i != 1 or count != 3]
        operands = list(dict.fromkeys(data_in(by_position, frame) + tensors))
    else:
        operands = data_in([*positional, *arguments.named.values()], frame)
        weight = arguments.named.get("weight") or arguments.named.get("pos_weight")
        if type(weight) is Data and weight.argument:
            operands.append(replace(weight, tensor=True))
    use = UseKind.MIXED if name.removesuffix("_") in names.REFUSE_MIXED_DEVICES else otherwise
    result = combine(operands, frame, arguments.node, strict, use)
    if result is not UNKNOWN and not result.on_model_device:
        _shape(result, name, positional, arguments)
    elif name in names.REDUCTIONS and result.on_model_device and len(positional) < 2 and not arguments.named:
        result.dims = 0
    return Container("tuple", [result]) if name in names.SPLITS and result.tensor else result


def _shape(result: Data, name: str, positional: list[Value], arguments: Arguments) -> None:
    first = positional[0] if positional else None
    if name in names.VIEWS and type(first) is Data:
        result.storage, result.view = first.storage, True
    if name == "detach":
        result.grad = None
    result.precise |= name in names.COMPLEX_RESULTS
    if name in names.TO_SCALAR or (name in names.REDUCTIONS and len(positional) < 2 and not arguments.named):
        result.dims = 0
    elif name in names.REDUCTIONS and "keepdim" not in arguments.named:
        both_tensors = len(positional) > 1 and type(positional[1]) is Data and positional[1].tensor
        result.dims = result.dims if both_tensors else fewer_dims(result.dims, 1)
    elif name == "squeeze":
        result.dims = SOME_DIMS if result.dims and result.dims > 1 else None
    elif name == "unsqueeze":
        result.dims = SOME_DIMS if result.dims is None else result.dims + 1
    elif name in names.RESHAPES:
        result.dims = SOME_DIMS


def call_method(data: Data, name: str, arguments: Arguments, frame: Frame) -> Value:
    if name in names.MOVES:
        result = move(data, name, arguments, frame)
        if not (frame.run.before_move or data.sources or data.explicit_cpu) and _goes_to_host_type(
            name, arguments
        ):
            result = Data(True, dims=SOME_DIMS if data.dims is None else data.dims, storage=Storage())
            factories.on_default_device(result, name, arguments, frame)
        return result
    if name in names.TENSOR_ONLY_METHODS and not data.tensor and data is not UNKNOWN:
        if data.sources or data.argument:
            data = replace(data, tensor=True, argument=False)
        prove_tensor(data)
    if name in names.REDUCTIONS and data.on_model_device and data.evidence is Evidence.PROOF:
        prove_tensor(data)
    if name == "numpy":
        frame.record(UseKind.NEEDS_CPU, data, arguments.node)
    plain = _python_result(name, arguments)
    if plain is not None:
        return plain
    if not data.tensor and not (data.on_model_device and name in names.SHARED_METHODS):
        return _unknown_method(data, name, arguments, frame)
    if name.startswith("new"):
        return _like(replace(data, dims=SOME_DIMS) if data.sources else data, arguments, frame)
    if name in ("float", "double"):
        return cast(data, name, frame, arguments)
    if name.endswith("_") or (name in names.SAME_OBJECT and frame.run.before_move):
        return _in_place(data, name, arguments, frame)
    return _operate(name, [data, *arguments.positional], arguments, frame)


def _goes_to_host_type(method: str, arguments: Arguments) -> bool:
    """`x.type(torch.FloatTensor)` is a cast and a move to the CPU, where only a scalar does no harm."""
    kind = arguments.get(0, "dtype")
    if method != "type" or type(kind) is not Symbol:
        return False
    match arguments.node:
        case ast.Call(ast.Attribute(ast.Call(ast.Attribute(attr=last)))) if (
            last in names.REDUCTIONS | names.TO_SCALAR
        ):
            return False
    return kind.dotted.removeprefix("torch.") in names.LEGACY_CONSTRUCTORS


def _python_result(name: str, arguments: Arguments) -> Value | None:
    if name in names.TO_PYTHON or (name == "size" and arguments.values()):
        return Plain.NUMBER
    if name in ("size", "tolist"):
        return Container("tuple", [Plain.NUMBER])
    return Plain.ARRAY if name == "numpy" else None


def _unknown_method(data: Data, name: str, arguments: Arguments, frame: Frame) -> Value:
    if data.sources and name in (*names.SHARED_METHODS, "get", "log_prob"):
        return combine([data, *data_in(arguments.positional[name == "get" :], frame)], frame, arguments.node)
    result = escape(arguments, frame)
    return guessed_input() if data.on_model_device else result


def escape(arguments: Arguments, frame: Frame) -> Data:
    """The result of a call to code that cannot be seen."""
    if frame.run.before_move:
        return UNKNOWN
    operands = data_in(arguments.values(), frame)
    partner = next((each for each in operands if each.on_model_device), None)
    if partner is None:
        return UNKNOWN
    for operand in operands:
        if operand.tensor and operand.dims != 0:
            frame.record(UseKind.PASSED, operand, arguments.node, partner)
    return guessed_input()


def _in_place(data: Data, name: str, arguments: Arguments, frame: Frame) -> Data:
    if name == "requires_grad_":
        asked = arguments.get(0, "requires_grad")
        data.grad = None if is_false(asked) else Grad.ASKED
    elif name.endswith("_"):
        frame.record(UseKind.WRITTEN, data, arguments.node)
        if name == "copy_" and data.storage and data.storage.layer:
            data.storage.layer.touched = True
        _operate(name, [data, *arguments.positional], arguments, frame)
    return data


def attribute(data: Data, name: str, frame: Frame) -> Value:
    if name in ("device", "is_cuda"):
        frame.run.compared_devices |= name == "is_cuda"
        if data.on_model_device and not data.optional:
            prove_tensor(data)
        unknown = data.tensor and not (data.on_model_device or data.sources or data.role)
        on_cpu = data.explicit_cpu or (
            data.made_on_cpu and not data.explicit_device and frame.run.entry == "__init__"
        )
        return Device(name="cpu" if on_cpu else None, beside=sources_of_tensor(data), unknown=unknown)
    if name == "shape":
        if data.on_model_device:
            prove_tensor(data)
        return Container("tuple", [Plain.NUMBER])
    if name in ("dtype", "ndim"):
        return Plain.DTYPE if name == "dtype" else Plain.NUMBER
    if data.distribution and name in names.DISTRIBUTION_TENSORS:
        return replace(data, distribution=name == "base_dist")
    if name in names.TENSOR_ATTRIBUTES and (data.tensor or data.on_model_device or data.sources):
        result = combine([data], frame, None)
        result.storage, result.view = data.storage, True
        result.grad = None if name == "data" else result.grad
        return result
    return guessed_input() if data.on_model_device and not data.tensor else UNKNOWN


def index(data: Data, key: Value, frame: Frame, node: ast.expr) -> Data:
    """`data[key]`. An index may be on the CPU whatever it indexes, but not the other way round."""
    if data.on_model_device and not frame.run.before_move:
        dims = 0 if is_number(key) else None  # It may be one element, which any tensor takes as an index.
        return Data(data.tensor, True, dims=dims, evidence=data.evidence, storage=data.storage, view=True)
    if not (data.tensor or data.sources):
        return UNKNOWN
    keys = key.items if type(key) is Container and key.kind == "tuple" and key.exact else [key]
    tensors = [each for each in keys if type(each) is Data and each.tensor]
    partner = next((each for each in keys if type(each) is Data and each.on_model_device), None)
    if partner and partner.dims != 0 and data.tensor:
        frame.record(UseKind.INDEXED, replace(data, dims=SOME_DIMS), node, partner)
        tensors += [partner] if partner.first_input else []
    result = combine([data], frame, node)
    if not tensors:
        result.storage, result.view = data.storage, True
    scalars = sum(is_number(each) or (type(each) is Data and not each.tensor) for each in keys)
    if tensors or any(is_none(each) or is_text(each) or type(each) is Container for each in keys):
        result.dims = SOME_DIMS if data.tensor else None
    elif data.dims is None and is_number(key):
        result.dims = 0  # A table of unknown rank that is read by one number is most often a schedule.
    else:
        result.dims = fewer_dims(data.dims, scalars)
    return result
