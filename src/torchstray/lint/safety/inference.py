"""Show what an expression is: a dense tensor, a number, a container of them. The rest is unknown."""

import ast

from torchstray.lint.classes import Class, last_part
from torchstray.lint.codebase import Codebase
from torchstray.lint.project import Definition, FunctionNode
from torchstray.lint.safety import torch_api as api
from torchstray.lint.safety.calls import (
    Callee,
    call_of,
    callees,
    class_at,
    class_of_self,
    family,
    library_name,
    methods_named,
    own_attributes,
    resolve,
    uses_of,
)
from torchstray.lint.safety.evidence import certain_reads
from torchstray.lint.safety.value_types import (
    ANY_TENSOR,
    NONE,
    NUMBER,
    TENSOR,
    UNKNOWN,
    Atom,
    Items,
    Layer,
    Types,
    element_of,
    result_of,
    union,
)
from torchstray.lint.safety.variables import bindings_at, is_read, scope_of
from torchstray.lint.safety.verdict import NotShownError

_ANNOTATIONS = {"Tensor": ANY_TENSOR, "int": NUMBER, "float": NUMBER}
_PAIR_LAYERS = {
    "torch.nn.GRU": TENSOR,
    "torch.nn.RNN": TENSOR,
    "torch.nn.LSTM": frozenset({Items((TENSOR, TENSOR))}),
    "torch.nn.MultiheadAttention": TENSOR | NONE,
}
_MAX_STEPS = 3000


def types_of(code: Codebase, node: ast.expr) -> Types:
    return _Inference(code).expression(node)


def types_of_variable(code: Codebase, name: str, at: ast.AST) -> Types:
    return _Inference(code).variable(name, at)


def types_of_member(code: Codebase, cls: Class, name: str) -> Types:
    return _Inference(code).member(cls, name)


def types_assigned_to(code: Codebase, target: ast.AST) -> Types:
    return _Inference(code).target(target)


class _Inference:
    def __init__(self, code: Codebase) -> None:
        self._code = code
        self._open: set[ast.AST] = set()
        self._steps = 0

    def expression(self, node: ast.expr) -> Types:
        if node in self._open:
            return frozenset()  # A value that is computed from itself adds nothing to what it started as.
        self._steps += 1
        if self._steps > _MAX_STEPS:
            return UNKNOWN
        self._open.add(node)
        try:
            return self._expression(node)
        except NotShownError:
            return UNKNOWN
        finally:
            self._open.remove(node)

    def _expression(self, node: ast.expr) -> Types:
        match node:
            case ast.Constant(value):
                return NONE if value is None else NUMBER if isinstance(value, int | float) else UNKNOWN
            case ast.Name(name):
                return self.variable(name, node)
            case ast.Attribute():
                return self._attribute(node)
            case ast.Call():
                return self._call(node)
            case ast.BinOp(left, _, right) | ast.Compare(
                left, [ast.Eq() | ast.NotEq() | ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE()], [right]
            ):
                return self._arithmetic(left, right)
            case ast.UnaryOp(ast.USub() | ast.Invert(), operand):
                return self._arithmetic(operand, operand)
            case ast.IfExp(_, first, second):
                return self.expression(first) | self.expression(second)
            case ast.Subscript(value, index):
                types = self.expression(value)
                return (
                    element_of(types)
                    if types - NONE <= ANY_TENSOR or not isinstance(index, ast.Slice)
                    else UNKNOWN
                )
            case ast.Tuple(parts) if not any(isinstance(each, ast.Starred) for each in parts):
                return frozenset({Items(tuple(map(self.expression, parts)))})
        return UNKNOWN

    def _arithmetic(self, left: ast.expr, right: ast.expr) -> Types:
        first = self.expression(left) - NONE
        if first and first <= ANY_TENSOR:
            return TENSOR
        second = first if right is left else self.expression(right) - NONE
        if second and second <= ANY_TENSOR:
            return TENSOR
        if not (first and second):
            return frozenset()
        return NUMBER if first | second == NUMBER else UNKNOWN

    def variable(self, name: str, at: ast.AST) -> Types:
        code = self._code
        # Only its callers can tell whether a constructor's argument is a Parameter, so they are asked first.
        in_constructor = getattr(scope_of(code, at), "name", "") == "__init__"
        bindings = bindings_at(code, name, at)
        is_argument = all(isinstance(each, ast.arg) for each in bindings)
        if is_argument and not in_constructor and self._is_used_as_tensor(name, at):
            return ANY_TENSOR
        types = union(map(self.target, bindings)) if bindings else UNKNOWN
        return ANY_TENSOR if not types <= ANY_TENSOR and self._is_used_as_tensor(name, at) else types

    def _is_used_as_tensor(self, name: str, at: ast.AST) -> bool:
        code = self._code
        for read in certain_reads(code, name, at):
            match code.parent(read):
                case ast.Attribute() as method if call_of(code, method) and self._only_tensors_have(
                    method.attr
                ):
                    return True
                case ast.Call(function, [first, *_]) if first is read:
                    dotted = library_name(code, function)
                    if api.FUNCTIONAL.fullmatch(dotted) or (
                        dotted.startswith("torch.") and dotted.endswith("_like")
                    ):
                        return True
                    if not dotted and self.expression(function) == {Layer()}:
                        return True
        return False

    def _only_tensors_have(self, method: str) -> bool:
        return method in api.ONLY_TENSORS_HAVE and not self._code.search(
            f"def {method}", rf"def {method}\(\s*self"
        )

    def target(self, node: ast.AST) -> Types:
        """What is assigned to a variable, a parameter, an attribute or an item."""
        if isinstance(node, ast.arg):
            return self._parameter(node)
        match parent := self._code.parent(node):
            case (
                ast.Assign(value=value)
                | ast.AnnAssign(value=ast.expr() as value)
                | ast.NamedExpr(value=value)
            ):
                return self.expression(value)
            case ast.AugAssign(target, _, value):
                before = self.expression(target) - NONE
                return before if before <= ANY_TENSOR else self._arithmetic(target, value)
            case ast.Tuple(parts) | ast.List(parts) if not any(
                isinstance(each, ast.Starred) for each in parts
            ):
                index = next(index for index, each in enumerate(parts) if each is node)
                return element_of(self.target(parent), index, len(parts))
            case ast.For(iter=source) | ast.comprehension(iter=source):
                return element_of(self.expression(source))
        return UNKNOWN

    def _parameter(self, node: ast.arg) -> Types:
        code = self._code
        function = scope_of(code, node)
        annotated = (
            _ANNOTATIONS.get(last_part(ast.unparse(node.annotation)), UNKNOWN) if node.annotation else UNKNOWN
        )
        if not isinstance(function, FunctionNode) or node in (function.args.vararg, function.args.kwarg):
            return UNKNOWN
        spec, given = function.args, list[ast.expr | None]()
        defaults = dict(zip([*spec.posonlyargs, *spec.args][::-1], spec.defaults[::-1], strict=False))
        default = defaults.get(node) or dict(zip(spec.kwonlyargs, spec.kw_defaults, strict=True)).get(node)
        declared = annotated | (self.expression(default) if default else frozenset())
        if function.name in ("forward", "__call__") or (annotated != UNKNOWN and function.name != "__init__"):
            return declared
        if default and annotated == UNKNOWN and self.expression(default) != NONE:
            declared = self.expression(default)
        is_method = isinstance(code.parent(function), ast.ClassDef) and [*spec.args, node][0].arg in (
            "self",
            "cls",
        )
        callee = Callee(function, is_method)
        for use in uses_of(code, function):
            if (call := call_of(code, use)) is None:
                return UNKNOWN
            positional = [each for each in call.args if node in callee.parameters_for(call, each)]
            named = [each for each in call.keywords if node in callee.parameters_for(call, each)]
            if not all(each.arg for each in named):
                return UNKNOWN
            given += [*positional, *(each.value for each in named)] if positional or named else [default]
        return union(self.expression(each) if each else UNKNOWN for each in given) if given else declared

    def member(self, cls: Class, name: str) -> Types:
        """All that the family of `cls` assigns to `self.name`, or registers as that."""
        code = self._code
        found = [self.target(each) for each in own_attributes(code, cls, name) if not is_read(each)]
        for each in own_attributes(code, cls, "register_buffer"):
            match call_of(code, each):
                case ast.Call(_, [ast.Constant(registered), value, *_]) if registered == name:
                    found.append(TENSOR | (self.expression(value) & NONE))
        return union(found) if found and all(name not in each.own for each in family(code, cls)) else UNKNOWN

    def _attribute(self, node: ast.Attribute) -> Types:
        code = self._code
        if cls := class_of_self(code, node.value):
            return self.member(cls, node.attr)
        if library_name(code, node) in ("math.pi", "numpy.pi", "torch.pi", "math.e"):
            return NUMBER
        owner = self.expression(node.value) - NONE
        if node.attr == "weight" and owner == {Layer()}:
            return ANY_TENSOR
        return TENSOR if node.attr in api.TENSOR_PROPERTIES and owner <= ANY_TENSOR else UNKNOWN

    def _call(self, call: ast.Call) -> Types:
        code, function = self._code, call.func
        found = resolve(code, function)
        if isinstance(found, str):
            return self._library_call(found, call)
        if isinstance(found, Definition) and isinstance(found.node, ast.ClassDef):
            forwards = methods_named(code, class_at(code, found.node), "forward")
            return frozenset({Layer(tuple(forwards))}) if forwards else UNKNOWN
        if functions := callees(code, function):
            return union(self._result(each.function) for each in functions)
        if isinstance(function, ast.Attribute) and not class_of_self(code, function.value):
            receiver = self.expression(function.value) - NONE
            if receiver <= ANY_TENSOR or self._only_tensors_have(function.attr):
                return result_of(function.attr, receiver if receiver <= ANY_TENSOR else ANY_TENSOR, call)
            return UNKNOWN
        return union(self._output(layer, call) for layer in self.expression(function) - NONE)

    def _output(self, layer: Atom | Items | Layer, call: ast.Call) -> Types:
        if not isinstance(layer, Layer):
            return UNKNOWN
        if layer.second:  # A packed sequence comes out packed.
            is_dense = call.args and self.expression(call.args[0]) <= ANY_TENSOR
            return frozenset({Items((TENSOR if is_dense else UNKNOWN, layer.second))})
        return union(map(self._result, layer.forwards)) if layer.forwards else TENSOR

    def _result(self, function: FunctionNode | ast.Lambda) -> Types:
        code = self._code
        if isinstance(function, ast.Lambda):
            return self.expression(function.body)
        exits = [
            node for node in code.walk(function) if isinstance(node, ast.Return | ast.Yield | ast.YieldFrom)
        ]
        own = [node for node in exits if scope_of(code, node) is function]
        if isinstance(function, ast.AsyncFunctionDef) or not all(
            isinstance(node, ast.Return) for node in own
        ):
            return UNKNOWN
        falls_through = frozenset() if _always_ends(function.body) else NONE
        return falls_through | union(self.expression(node.value) if node.value else NONE for node in own)

    def _library_call(self, dotted: str, call: ast.Call) -> Types:
        name = last_part(dotted)
        if dotted in ("float", "int", "len") or dotted.startswith("math."):
            return NUMBER
        if dotted in ("torch.nn.Parameter", "torch.nn.parameter.Parameter"):
            return frozenset({Atom.PARAMETER})
        if api.FUNCTIONAL.fullmatch(dotted) and all(each.arg != "return_indices" for each in call.keywords):
            return TENSOR
        if api.TENSOR_LAYER.fullmatch(dotted):
            return frozenset({Layer()})
        if dotted in _PAIR_LAYERS:
            return frozenset({Layer(second=_PAIR_LAYERS[dotted])})
        if dotted == "torch.nn.Sequential" and call.args:
            ends = self.expression(call.args[0]) | self.expression(call.args[-1])
            return ends if ends == {Layer()} else UNKNOWN
        if not dotted.startswith("torch.") or "sparse" in dotted or "nested" in dotted:
            return UNKNOWN
        first = self.expression(call.args[0]) if call.args and name not in api.GIVE_A_NEW_TENSOR else TENSOR
        return result_of(name, TENSOR if first <= TENSOR | NUMBER or _is_literal(call) else ANY_TENSOR, call)


def _is_literal(call: ast.Call) -> bool:
    return bool(call.args) and isinstance(call.args[0], ast.List | ast.Tuple | ast.ListComp)


def _always_ends(block: list[ast.stmt]) -> bool:
    match block[-1] if block else None:
        case ast.If(_, first, second):
            return _always_ends(first) and _always_ends(second)
        case ast.With(_, body):
            return _always_ends(body)
        case last:
            return isinstance(last, ast.Return | ast.Raise)
