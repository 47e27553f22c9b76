"""When a second name for a registered tensor can become a property."""

import ast
from dataclasses import dataclass

from torchstray.lint.codebase import Codebase, Span
from torchstray.lint.safety import torch_api as api
from torchstray.lint.safety.attributes import (
    ModuleAttribute,
    is_lookup,
    require_same_object,
    taken_from,
)
from torchstray.lint.safety.calls import call_of
from torchstray.lint.safety.inference import types_of
from torchstray.lint.safety.names import NamePattern
from torchstray.lint.safety.properties import Property
from torchstray.lint.safety.tensor_uses import require_any_device
from torchstray.lint.safety.value_types import Layer
from torchstray.lint.safety.variables import statement_of
from torchstray.lint.safety.verdict import Claim


@dataclass(frozen=True)
class CanReadThrough(Claim):
    """An alias and the tensor that it was taken from stay the same tensor for as long as both live."""

    property: Property
    value: Span | None
    """The expression that the property evaluates anew, unless it looks up a buffer by its name."""
    has_setter: bool

    def prove(self, code: Codebase) -> None:
        for read in self.property.reads(code, updated_in_place=self.has_setter):
            require_same_object(code, read)
            require_any_device(code, read)
        if self.value:
            require_fixed_view(code, self.property.attribute, code.node_at(self.value, ast.expr))


def require_fixed_view(code: Codebase, attribute: ModuleAttribute, node: ast.expr) -> None:
    """`node` is a tensor of the module or of one of torch's layers in it, or a fixed view of one."""
    match node:
        case ast.Attribute(ast.Name("self")):
            return None
        case ast.Attribute(value, "data" | "T"):
            return require_fixed_view(code, attribute, value)
        case ast.Attribute(ast.Attribute(ast.Name("self"), child) as layer) if types_of(code, layer) == {
            Layer()
        }:
            for access in attribute.accesses(code, NamePattern(child)):
                if is_lookup(access) and not call_of(code, access.node):
                    _require_layer_unchanged(code, access.node)
            return None
        case ast.Subscript(value, index) if _is_constant(index):
            return require_fixed_view(code, attribute, value)
        case ast.Call(ast.Attribute(value, method), given, []) if method in api.ALWAYS_VIEWS and all(
            map(_is_constant, given)
        ):
            return require_fixed_view(code, attribute, value)
    raise code.doubt(node, "is not shown to give the same tensor each time")


def _require_layer_unchanged(code: Codebase, layer: ast.AST) -> None:
    first = next(taken_from(code, layer), None)
    if not isinstance(first, ast.Attribute) or first.attr not in api.LAYER_TENSORS | {
        "parameters",
        "eval",
        "train",
    }:
        raise code.doubt(statement_of(code, layer), "may replace the layer's tensors")
    require_same_object(code, layer)


def _is_constant(node: ast.expr) -> bool:
    parts = ast.Constant | ast.Slice | ast.Tuple | ast.UnaryOp | ast.unaryop | ast.expr_context
    return all(
        isinstance(each, parts) and not isinstance(getattr(each, "value", 0), bool) for each in ast.walk(node)
    )
