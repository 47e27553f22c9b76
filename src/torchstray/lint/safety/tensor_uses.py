"""Show that what is done with a tensor still works once the tensor is on the model's device."""

import ast

from torchstray.lint.classes import decorators_of, last_part
from torchstray.lint.codebase import Codebase
from torchstray.lint.project import FunctionNode
from torchstray.lint.safety import torch_api as api
from torchstray.lint.safety.calls import (
    Callee,
    argument_of,
    call_of,
    callees,
    class_at,
    class_of_self,
    library_name,
    own_attributes,
    uses_of,
)
from torchstray.lint.safety.variables import (
    COMPREHENSIONS,
    bindings_at,
    is_read,
    reads_of,
    scope_of,
    targets_given,
)

_MAY_NEED_THE_CPU = "may need the tensor on the CPU"
_DERIVED = (ast.List, ast.Tuple, ast.Dict, ast.Starred, ast.IfExp, ast.BoolOp, ast.UnaryOp, *COMPREHENSIONS)
_ENDS = (ast.Expr, ast.If, ast.While, ast.Assert, ast.FormattedValue, ast.Slice)
_GIVE_PYTHON_VALUES = frozenset(
    {"len", "print", "int", "float", "bool", "str", "repr", "range", "isinstance"}
)


def require_any_device(code: Codebase, read: ast.AST, *, made_here: bool = False) -> None:
    """Follow a tensor, and what is computed from it alone, until it meets the model's other tensors.

    With `made_here` it is a new tensor of a forward pass, and the other new ones are fixed with it.
    """
    todo, seen = [read], {read}
    owner = next((each for each in code.ancestors(read) if isinstance(each, ast.ClassDef)), None)
    in_module = owner is not None and class_at(code, owner).is_module
    while todo:
        derived = _Step(code, todo.pop(), made_here, in_module).derived()
        todo += [node for node in derived if node not in seen]
        seen.update(derived)


class _Step:
    """One use of an expression. It gives the expressions that take their device from that one alone."""

    def __init__(self, code: Codebase, node: ast.AST, made_here: bool, in_module: bool) -> None:
        self._code, self._node, self._made_here, self._in_module = code, node, made_here, in_module

    def derived(self) -> list[ast.AST]:
        code, node = self._code, self._node
        parent = code.parent(node)
        if given := argument_of(code, node):
            return self._argument(*given)
        if not isinstance(parent, ast.AugAssign) and (targets := targets_given(parent, node)) is not None:
            return [read for target in targets for read in self._reads_after(target)]
        match parent:
            case ast.Attribute():
                return self._attribute(parent)
            case ast.Call():
                return self._combined(parent, parent.args)
            case ast.Subscript(value, index):
                return [parent] * is_read(parent) if value is node else self._combined(parent, [value, index])
            case ast.BinOp(left, _, right) | ast.AugAssign(left, _, right):
                return self._combined(parent, [left, right])
            case ast.Compare(left, operators, others):
                is_test = isinstance(operators[0], ast.Is | ast.IsNot | ast.In | ast.NotIn)
                return [] if is_test else self._combined(parent, [left, *others])
            case ast.Return():
                return self._results(scope_of(code, node))
        if isinstance(parent, _ENDS) or node is getattr(parent, "test", None):
            return []
        if isinstance(parent, _DERIVED):
            return [parent]
        raise code.doubt(parent, _MAY_NEED_THE_CPU)

    def _attribute(self, node: ast.Attribute) -> list[ast.AST]:
        call = call_of(self._code, node)
        if node.attr in api.ENDS_ON_ANY_DEVICE or (node.attr == "to" and call and api.only_moves(call)):
            return []
        is_known = node.attr.removesuffix("_") in api.WORKS_ON_ANY_DEVICE
        if not is_known or (call and any(each.arg == "generator" for each in call.keywords)):
            raise self._code.doubt(call or node, _MAY_NEED_THE_CPU)
        if call and node.attr in ("to", "type"):
            return [call]
        return self._combined(call, call.args) if call else [node] * is_read(node)

    def _combined(self, operation: ast.AST, operands: list[ast.expr]) -> list[ast.AST]:
        """The result is followed unless another tensor takes part, which must not be on the CPU."""
        others = [each for each in operands if each is not self._node]
        if any(map(self._is_on_the_cpu, others)):
            raise self._code.doubt(operation, "computes with a value that stays on the CPU")
        if not (self._in_module or self._made_here or all(map(_is_never_a_tensor, others))):
            raise self._code.doubt(
                operation, "computes outside the model, with a value that may be on the CPU"
            )
        is_value = isinstance(operation, ast.expr) and not isinstance(
            getattr(operation, "ctx", None), ast.Store
        )
        return [operation] if is_value and all(map(_is_never_a_tensor, others)) else []

    def _is_on_the_cpu(self, node: ast.expr, depth: int = 3) -> bool:
        code = self._code
        match node:
            case ast.Name(name) if depth:
                values = (value for each in bindings_at(code, name, node) for value in _given_to(code, each))
                return any(self._is_on_the_cpu(each, depth - 1) for each in values)
            case ast.Attribute(owner, name) if depth and (cls := class_of_self(code, owner)):
                targets = (each for each in own_attributes(code, cls, name) if not is_read(each))
                values = (value for each in targets for value in _given_to(code, each))
                return any(self._is_on_the_cpu(each, depth - 1) for each in values)
            case (
                ast.Subscript(value)
                | ast.BinOp(value, _, ast.Constant())
                | ast.BinOp(ast.Constant(), _, value)
            ):
                return self._is_on_the_cpu(value, depth)
            case ast.Call(function) if dotted := library_name(code, function):
                is_new = dotted.startswith("torch.") and last_part(dotted) in api.DENSE_FACTORIES
                is_placed = any(each.arg in ("device", None) for each in node.keywords)
                return (is_new and not is_placed and not self._made_here) or dotted in api.NUMPY_ARRAYS
            case ast.Call(ast.Attribute(value, method)):
                is_unary = method in api.WORKS_ON_ANY_DEVICE - {"to", "type", "type_as", "cuda"}
                return method in ("cpu", "numpy") or (is_unary and self._is_on_the_cpu(value, depth))
        return False

    def _argument(self, call: ast.Call, argument: ast.AST) -> list[ast.AST]:
        code, function = self._code, call.func
        dotted = library_name(code, function)
        if dotted in _GIVE_PYTHON_VALUES or dotted.startswith("math."):
            return []
        if dotted in api.PASS_ON | {"sum", "min", "max", "abs"} or dotted.startswith("einops."):
            return [call]
        if dotted.startswith("torch.") and not api.WANTS_THE_CPU.fullmatch(dotted):
            if all(each.arg != "generator" for each in call.keywords):
                is_layer = dotted.startswith("torch.nn.") and last_part(dotted)[0].isupper()
                return [] if is_layer else self._combined(call, call.args)
        elif functions := callees(code, function):
            parameters = (each for callee in functions for each in callee.parameters_for(call, argument))
            return [read for parameter in parameters for read in self._reads_after(parameter)]
        elif not dotted:
            if not isinstance(function, ast.Attribute) or class_of_self(code, function.value):
                return []  # A layer, which runs on the model's device.
            if function.attr.removesuffix("_") in api.WORKS_ON_ANY_DEVICE | {"apply", "forward"}:
                return self._combined(call, [function.value, *call.args])
        raise code.doubt(call, _MAY_NEED_THE_CPU)

    def _reads_after(self, target: ast.AST) -> list[ast.AST]:
        code = self._code
        match target:
            case ast.Name(name) | ast.arg(name):
                return [
                    read for read in reads_of(code, name, target) if target in bindings_at(code, name, read)
                ]
            case ast.Tuple(parts) | ast.List(parts):
                return [read for part in parts for read in self._reads_after(part)]
            case ast.Attribute(receiver, name) if cls := class_of_self(code, receiver):
                return [node for node in own_attributes(code, cls, name) if is_read(node)]
            case ast.Subscript(ast.Name(name) as container):
                return [read for read in reads_of(code, name, container) if read is not container]
            case ast.Subscript(ast.Attribute() as container):
                return self._reads_after(container)
        raise code.doubt(target, "keeps the tensor where it is not followed")

    def _results(self, function: ast.AST) -> list[ast.AST]:
        if not isinstance(function, FunctionNode) or function.name in ("forward", "__call__"):
            return []  # A model's output is expected on its device.
        uses = uses_of(self._code, function)
        if "property" in decorators_of(function):
            return list(uses)
        return [call for use in uses if (call := call_of(self._code, use))]


def _given_to(code: Codebase, target: ast.AST) -> list[ast.expr]:
    """What is assigned to a variable or an attribute, or passed for a parameter of a method."""
    if not isinstance(target, ast.arg):
        return list(filter(None, [getattr(code.parent(target), "value", None)]))
    method = scope_of(code, target)
    if not (isinstance(method, FunctionNode) and isinstance(code.parent(method), ast.ClassDef)):
        return []
    if method.name in ("forward", "__call__", "__init__"):
        return []
    callee = Callee(method, is_bound="staticmethod" not in decorators_of(method))
    calls = filter(None, (call_of(code, use) for use in uses_of(code, method)))
    return [each for call in calls for each in call.args if target in callee.parameters_for(call, each)]


def _is_never_a_tensor(node: ast.expr) -> bool:
    """Numbers and shapes, as far as their form shows."""
    match node:
        case ast.Constant() | ast.Call(ast.Name("len" | "int" | "float") | ast.Attribute(attr="size")):
            return True
        case ast.Attribute(attr="shape") | ast.Subscript(ast.Attribute(attr="shape")):
            return True
        case ast.UnaryOp(operand=operand) | ast.Starred(operand):
            return _is_never_a_tensor(operand)
        case ast.Tuple(parts) | ast.List(parts):
            return all(map(_is_never_a_tensor, parts))
    return False
