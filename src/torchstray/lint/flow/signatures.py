"""Binding arguments to parameters, and what a parameter is when its caller cannot be seen."""

import ast
import re
from dataclasses import replace
from pathlib import Path

from torchstray.lint.classes import Class, is_module_name, last_part, resolve_expression
from torchstray.lint.flow import scopes
from torchstray.lint.flow.contents import data_in, read_from
from torchstray.lint.flow.frame import Arguments, Frame
from torchstray.lint.flow.joins import join_all
from torchstray.lint.flow.trace import SlotScope
from torchstray.lint.flow.values import (
    NONE,
    SOME_DIMS,
    UNKNOWN,
    Const,
    Container,
    Data,
    Device,
    Evidence,
    Function,
    Layer,
    MemberKind,
    Plain,
    Storage,
    Symbol,
    Value,
    guessed_input,
    is_none,
    is_number,
    is_text,
)
from torchstray.lint.project import Definition, Imported
from torchstray.rules.names import FORWARD_PASSES

_PLAIN_TYPES = {
    **dict.fromkeys(("int", "float", "bool"), Plain.NUMBER),
    "str": Plain.TEXT,
    "ndarray": Plain.ARRAY,
    "NDArray": Plain.ARRAY,
    "dtype": Plain.DTYPE,
}
_CONTAINER_TYPES = {"list": "list", "tuple": "tuple", "dict": "dict", "sequence": "list", "mapping": "dict"}
_NUMBER_NAME = re.compile(
    r"(?:n|num)_\w+|(?:\w+_)?(?:len|length|dim|epoch|channels)|n|dims?|batch_size|width|height"
    r"|(?:\w+_)?(?:rate|ratio|temperature|eps|epsilon)"
)
_KEPT_ON_CPU = re.compile(r"(?:^|_)(?:lens|lengths?|sizes?|shapes?|state_dict)$")
_PREPARES_DATA = re.compile(r"^(?:Base|Data)?Transform$|Augment|Preprocess")
"""Modules with these names mostly run in a data loader, on the CPU."""
_TRANSFORM_FILES = frozenset({"transforms", "augmentation", "augmentations"})
_MAX_NESTING = 4


def bind(function: Function, arguments: Arguments, frame: Frame) -> None:
    """Fill the names of the new `frame`. With open arguments, what is not given is guessed."""
    signature = function.node.args
    parameters = signature.posonlyargs + signature.args
    defaults = [None] * (len(parameters) - len(signature.defaults)) + [*signature.defaults]
    given = arguments.positional if function.receiver is None else [function.receiver, *arguments.positional]
    pairs = zip(parameters + signature.kwonlyargs, defaults + signature.kw_defaults, strict=True)
    for index, (parameter, default) in enumerate(pairs):
        value = (
            given[index] if index < min(len(given), len(parameters)) else arguments.named.get(parameter.arg)
        )
        if value is None and parameter.arg in function.defaults:
            value = read_from(frame.holder, function.defaults[parameter.arg], frame)
        elif value is None and default is not None and not arguments.open:
            value = _default(parameter.arg, default, frame)
        elif value is None:
            value = _guess(parameter, default, frame)
            if type(value) is Data and value.on_model_device:
                _weigh_input(value, parameter, index == 1, default is not None, frame)
            elif type(value) is Container and _prepares_data(parameter.arg, frame):
                for data in data_in([value], frame):
                    data.evidence = Evidence.GUESS
        elif _is_vague(value) and (parameter.annotation or default):
            value = _refine(value, parameter, default, frame)
        frame.names[parameter.arg] = value
    if signature.vararg:
        rest = given[len(parameters) :] or ([_outsider(frame)] if arguments.open else [])
        frame.names[signature.vararg.arg] = Container("tuple", rest, exact=not arguments.open)
    if signature.kwarg:
        frame.names[signature.kwarg.arg] = UNKNOWN


def _weigh_input(data: Data, parameter: ast.arg, is_first: bool, is_optional: bool, frame: Frame) -> None:
    """Say how sure it is that an argument from outside is a tensor on the model's device."""
    is_forward = frame.run.entry in FORWARD_PASSES
    is_other_type = (
        not data.tensor and parameter.annotation and "Tensor" not in ast.unparse(parameter.annotation)
    )
    data.first_input = is_forward and is_first and not (is_optional or is_other_type)
    if is_other_type or _prepares_data(parameter.arg, frame) or _KEPT_ON_CPU.search(parameter.arg):
        data.evidence = Evidence.GUESS
    elif data.tensor or data.first_input:
        data.evidence = Evidence.PROOF if is_forward else Evidence.INPUT
    else:
        data.evidence = Evidence.INPUT if is_forward and not is_optional else Evidence.GUESS


def _prepares_data(parameter: str, frame: Frame) -> bool:
    """Whether the method seems to run in a data loader, by the name of its class or by where it is kept."""
    if frame.owner and any(_PREPARES_DATA.search(each.name) for each in frame.owner.lineage):
        return True
    # Normalising flows are kept under these names too, but take no single image.
    path = Path(frame.file.source.name)
    return parameter in ("img", "image") and not _TRANSFORM_FILES.isdisjoint((path.stem, path.parent.name))


def _is_vague(value: Value) -> bool:
    return (
        type(value) is Data
        and not value.sources
        and (not value.tensor or (value.mixed and value.on_model_device))
    )


def _refine(value: Value, parameter: ast.arg, default: ast.expr | None, frame: Frame) -> Value:
    """Let an annotation say what an unknown argument is, but not where it is."""
    guess = _guess(parameter, default, frame)
    if type(guess) is not Data:
        return guess if isinstance(guess, Plain | Device | Container | Layer) else value
    if frame.run.before_move:
        return guess if guess.tensor and getattr(frame.function, "name", "") == "__init__" else value
    if not (guess.tensor and type(value) is Data and value.on_model_device):
        return value
    return replace(guess, evidence=value.evidence)


def _default(name: str, node: ast.expr, frame: Frame) -> Value:
    if type(node) is ast.Constant:
        return Const(node.value)
    slot = frame.run.trace.statics.get(node) or scopes.define_static(
        name, SlotScope.DEFAULT, node, frame, node
    )
    return scopes.read_slot(slot, frame)


def _outsider(frame: Frame) -> Data:
    return Data(argument=frame.run.entry == "__init__") if frame.run.before_move else guessed_input()


def is_device_name(parameter: str) -> bool:
    return parameter == "device" or parameter.endswith("_device")


def is_cpu_default(default: ast.expr | None) -> bool:
    match default:
        case ast.Constant(None | "cpu") | ast.Call(args=[ast.Constant("cpu")]):
            return True
    return False


def _guess(parameter: ast.arg, default: ast.expr | None, frame: Frame) -> Value:
    name = parameter.arg
    if is_device_name(name):
        return Device(optional=is_cpu_default(default))
    if name == "dtype":
        return Plain.DTYPE
    if _NUMBER_NAME.fullmatch(name) and parameter.annotation is None:
        return Plain.NUMBER
    fallback = NONE if default is None else _default(name, default, frame)
    if is_number(fallback) or is_text(fallback):
        return Plain.NUMBER if is_number(fallback) else Plain.TEXT
    if type(fallback) is Symbol and fallback.dotted.endswith("Tensor"):
        return UNKNOWN  # `tensor=torch.FloatTensor` is there to be given the type for the GPU.
    if not is_none(fallback) and fallback is not UNKNOWN:
        return fallback
    value = _annotated(parameter.annotation, frame, _MAX_NESTING) if parameter.annotation else None
    if value is None or value is UNKNOWN:
        value = _outsider(frame)
        # A union with a number or a list tells that the code must cope with those too.
        value.argument &= parameter.annotation is None
    if type(value) is Data and default is not None:
        value.optional = True
    return value


def _annotated(node: ast.expr, frame: Frame, depth: int) -> Value:
    if not depth:
        return UNKNOWN
    match node:
        case ast.Constant(value=None):
            return NONE
        case ast.Constant(value=str(text)):
            try:
                return _annotated(ast.parse(text, mode="eval").body, frame, depth - 1)
            except (SyntaxError, ValueError):
                return UNKNOWN
        case ast.BinOp(left=left, right=right):
            return _either([_annotated(left, frame, depth), _annotated(right, frame, depth)])
        case ast.Subscript(value=ast.Name(id=name) | ast.Attribute(attr=name), slice=inner):
            parts = inner.elts if isinstance(inner, ast.Tuple) else [inner]
            return _generic(name, parts, frame, depth - 1)
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return _named_type(name, node, frame)
    return UNKNOWN


def _either(options: list[Value]) -> Value:
    """A union says what a value is only if all its members, None aside, agree."""
    kinds = {type(option) for option in options if not is_none(option)}
    if len(kinds) > 1 or any(option is UNKNOWN for option in options):
        return UNKNOWN
    return join_all(options)


def _generic(name: str, parts: list[ast.expr], frame: Frame, depth: int) -> Value:
    if name in ("Optional", "Union"):
        options = [_annotated(part, frame, depth) for part in parts]
        return _either(options + [NONE] * (name == "Optional"))
    kind = _CONTAINER_TYPES.get(name.lower())
    if kind is None or not parts:
        # `Float[Tensor, "b n"]` and `Annotated[Tensor, ...]` are tensors.
        wraps = parts and name in ("Annotated", "Float", "Int", "Bool", "Shaped")
        return _annotated(parts[0], frame, depth) if wraps else UNKNOWN
    if kind == "dict":
        keys, items = [_annotated(parts[0], frame, depth)], [_annotated(parts[-1], frame, depth)]
        return Container(kind, items, keys)
    items = [_annotated(part, frame, depth) for part in parts if not isinstance(part, ast.Constant)]
    items = [_outsider(frame) if item is UNKNOWN else item for item in items]
    return Container(kind, items, exact=kind == "tuple" and len(items) == len(parts) > 1)


def _named_type(name: str, node: ast.expr, frame: Frame) -> Value:
    if name in _PLAIN_TYPES:
        return _PLAIN_TYPES[name]
    if name == "device":
        return Device()
    if name == "Size":
        return Container("tuple", [Plain.NUMBER])
    before_move = frame.run.before_move
    if name.endswith("Config"):
        return Plain.SETTINGS
    binding = frame.file.bindings.get(name)
    if not before_move and isinstance(binding, Imported) and binding.level and not name.endswith("Tensor"):
        return UNKNOWN  # What an input's class is does not repay parsing its file.
    found = resolve_expression(frame.file, node)
    if isinstance(found, Definition) and isinstance(found.node, ast.ClassDef):
        cls = Class.of(found.file, found.node)
        return Layer(name, cls=cls, registered=not before_move) if cls.is_module else UNKNOWN
    if not isinstance(found, str) or not found.startswith("torch."):
        return Plain.SETTINGS if name in ("Path", "Axes", "Namespace") else UNKNOWN
    if is_module_name(found):
        return Layer(name, registered=not before_move)
    role = MemberKind.PARAMETER if last_part(found) == "Parameter" else None
    distribution = ".distributions." in found
    if not (role or distribution or found.endswith("Tensor")):
        return UNKNOWN
    data = Data(True, not before_move, role=role, distribution=distribution, argument=before_move)
    data.storage = Storage(role)
    data.dims = SOME_DIMS if distribution else None
    return data
