"""What the test of an `if` says about a variable."""

import ast
import re
from dataclasses import replace
from itertools import takewhile

from torchstray.lint.files.source import Source
from torchstray.lint.flow.frame import Frame
from torchstray.lint.flow.values import (
    UNKNOWN,
    Const,
    Container,
    Data,
    Layer,
    MemberKind,
    Plain,
    Storage,
    Value,
    is_text,
    is_true,
)

_HOST_TYPES = frozenset({"ndarray", "int", "float", "Number"})
_ONLY_DURING_EXPORT = frozenset(
    {
        "is_tracing",
        "_is_tracing",
        "is_scripting",
        "is_in_onnx_export",
        "is_torch_fx_proxy",
        "_get_tracing_state",
    }
)
_ABOUT_A_DEVICE = re.compile(r"device|cuda|gpu|DEVICE|CUDA|GPU")
_PLACES_A_TENSOR = re.compile(r"\.cuda\b|\.to\([^)]|\bdevice=")
_GPU_FLAG = re.compile(r"_?(?:(?:use|is|on|has|with)_?)?(?:cuda|gpu)(?:_available)?", re.IGNORECASE)


def choose_arm(node: ast.If | ast.IfExp, frame: Frame) -> bool | None:
    """Whether a program on a GPU takes the first arm. None if it may take either."""
    decided = decide(node.test, frame)
    source = frame.file.source
    if decided is not None or not _is_about_a_device(node.test, source):
        return decided
    # Where a test of the device has one arm that places tensors, the other is the arm for the CPU.
    arms = [[node.body], [node.orelse]] if isinstance(node, ast.IfExp) else [node.body, node.orelse]
    first, second = (any(_PLACES_A_TENSOR.search(source.segment(each)) for each in arm) for arm in arms)
    has_two_arms = node.orelse or isinstance(arms[0][-1], ast.Return)
    return first if first != second and has_two_arms and not frame.run.before_move else None


def _is_about_a_device(test: ast.expr, source: Source) -> bool:
    # Its lines are quicker to get than its exact text.
    return bool(
        _ABOUT_A_DEVICE.search(source.lines_of(test)) and _ABOUT_A_DEVICE.search(source.segment(test))
    )


def decide(test: ast.expr, frame: Frame) -> bool | None:
    """The outcome of a test, where the caller has settled it or it only asks whether a GPU is in use."""
    if type(test) is ast.UnaryOp and type(test.op) is ast.Not:
        outcome = _is_given_a_tensor(test.operand, frame) or decide(test.operand, frame)
        return None if outcome is None else not outcome
    if type(test) is ast.BoolOp:
        outcomes, decisive = {decide(part, frame) for part in test.values}, type(test.op) is ast.Or
        return decisive if decisive in outcomes else None if None in outcomes else not decisive
    if _asks_for_a_gpu(test, frame):
        return True
    return False if _is_never_true(test, frame) else _decide_by_constant(test, frame)


def flag_of(node: ast.expr, frame: Frame) -> Const | None:
    """The value of `a is not None or b is not None`, where the caller has settled it."""
    parts = node.values if type(node) is ast.BoolOp else [node]
    outcome = decide(node, frame) if all(type(part) is ast.Compare for part in parts) else None
    return None if outcome is None else Const(outcome)


def _is_given_a_tensor(test: ast.expr, frame: Frame) -> bool:
    """The arm of `if not torch.is_tensor(x)` is for callers outside the model."""
    match test:
        case ast.Call(ast.Attribute(attr="is_tensor"), [ast.Name(name)]) | ast.Call(
            ast.Name("isinstance"), [ast.Name(name), ast.Name("Tensor") | ast.Attribute(attr="Tensor")]
        ) if not frame.run.before_move:
            value = frame.names.get(name)
            return type(value) is Data and not (value.mixed or value.optional)
    return False


def _asks_for_a_gpu(test: ast.expr, frame: Frame) -> bool:
    match test:
        case ast.Attribute(owner, "is_cuda"):
            return getattr(frame.names.get(getattr(owner, "id", "")), "on_model_device", False)
        case ast.Name(name) | ast.Attribute(attr=name):
            return _GPU_FLAG.fullmatch(name) is not None
        case ast.Call(ast.Attribute(ast.Attribute(attr="cuda"), "is_available")):
            return True
        case ast.Call(function, []):
            return _asks_for_a_gpu(function, frame)
    return False


def _decide_by_constant(test: ast.expr, frame: Frame) -> bool | None:
    if frame.loop is not None:
        return None  # A later iteration may find another value.
    match test:
        case ast.Name(name) if frame.function:
            value = frame.names.get(name)
            return bool(value.value) if type(value) is Const and not is_text(value) else None
        case ast.Compare(ast.Name(name), [ast.Is() | ast.IsNot() as operator], [ast.Constant(None)]):
            value = frame.names.get(name)
            if type(value) is Const:
                return (value.value is None) == isinstance(operator, ast.Is)
            if _was_given_a_fallback(name, test, frame):
                return isinstance(operator, ast.IsNot)
    return None


def _was_given_a_fallback(name: str, test: ast.expr, frame: Frame) -> bool:
    """Whether `if name is None: name = <literal>` has run before `test`, and nothing else assigns to it."""
    function = frame.function
    if not isinstance(function, ast.FunctionDef):
        return False
    for statement in takewhile(lambda each: (each.end_lineno or 0) < test.lineno, function.body):
        match statement:
            case ast.If(
                ast.Compare(ast.Name(tested), [ast.Is()], [ast.Constant(None)]),
                [ast.Assign([ast.Name(assigned) as target], ast.Constant(fallback))],
            ) if tested == assigned == name and fallback is not None:
                mentions = (each for each in ast.walk(function) if type(each) is ast.Name and each.id == name)
                return all(each is target or type(each.ctx) is ast.Load for each in mentions)
    return False


def _is_never_true(test: ast.expr, frame: Frame) -> bool:
    match test:
        case ast.Call(ast.Name("isinstance"), [ast.Name(name), types]) if not frame.run.before_move:
            # An arm that converts an array or a number is for callers outside the model.
            value = frame.names.get(name)
            return type(value) is Data and not (value.mixed and value.sources) and _are_host_types(types)
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name)) if name in _ONLY_DURING_EXPORT:
            return True
        case ast.Compare(_, [ast.Is() | ast.Eq()], [ast.Attribute(attr="ndarray")]):
            return not frame.run.before_move
        case ast.Attribute(ast.Name(name), "requires_grad"):
            value = frame.names.get(name)
            return type(value) is Data and value.tensor and bool(value.sources) and not value.grad
    return False


def is_first_pass(node: ast.If, frame: Frame) -> bool:
    """Whether it is `if first: ...; first = False` in a loop, whose `else` can only follow its body."""
    if frame.loop is None or type(node.test) is not ast.Name or not is_true(frame.names.get(node.test.id)):
        return False
    return any(ast.unparse(statement) == f"{node.test.id} = False" for statement in node.body)


def _are_host_types(node: ast.expr) -> bool:
    match node:
        case ast.Tuple(parts):
            return all(map(_are_host_types, parts))
        case ast.BinOp(left, _, right):
            return _are_host_types(left) and _are_host_types(right)
        case ast.Name(name) | ast.Attribute(attr=name):
            return name in _HOST_TYPES
    return False


def narrow(test: ast.expr, holds: bool, frame: Frame) -> None:
    """Refine the variables of `frame` for the arm in which `test` is `holds`."""
    if type(test) is ast.UnaryOp and type(test.op) is ast.Not:
        narrow(test.operand, not holds, frame)
    elif type(test) is ast.BoolOp and holds == (type(test.op) is ast.And):
        for part in test.values:
            narrow(part, holds, frame)
    elif type(test) is ast.Call and test.args and type(subject := test.args[0]) is ast.Name:
        value, function = frame.names.get(subject.id), ast.unparse(test.func)
        if value is not None and (function == "isinstance" or function.endswith("is_tensor")):
            types = ast.unparse(test.args[-1]) if function == "isinstance" else "Tensor"
            frame.names[subject.id] = _narrowed(value, types, holds)


def _narrowed(value: Value, types: str, holds: bool) -> Value:
    if type(value) is Container and holds and "Module" in types and "list" not in types:
        return Layer("ModuleList")
    if type(value) is not Data:
        return value
    if not holds:
        return UNKNOWN if types.endswith("Tensor") else value
    if types.endswith("Parameter"):
        return replace(value, tensor=True, role=MemberKind.PARAMETER, storage=Storage(MemberKind.PARAMETER))
    if types.endswith("Tensor"):
        return replace(value, tensor=True, mixed=False, optional=False)
    if "Tensor" in types or "Parameter" in types or value.distribution:
        return value
    return (
        Plain.NUMBER
        if types.strip("()").replace(", ", "") in ("int", "float", "intfloat", "floatint")
        else UNKNOWN
    )
