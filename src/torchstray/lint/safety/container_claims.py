"""When a list, tuple or dict of tensors can become a property."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

from torchstray.lint.codebase import Codebase, Span
from torchstray.lint.safety import torch_api as api
from torchstray.lint.safety.alias_claims import require_fixed_view
from torchstray.lint.safety.attributes import (
    require_same_object,
    require_types,
)
from torchstray.lint.safety.calls import library_name
from torchstray.lint.safety.properties import MAY_CHANGE, Property
from torchstray.lint.safety.tensor_uses import require_any_device
from torchstray.lint.safety.value_types import NONE, TENSOR
from torchstray.lint.safety.variables import bindings_at, position, reads_of, scope_of, statement_of
from torchstray.lint.safety.verdict import Claim


class Contents(Enum):
    TENSORS = auto()
    """Each becomes a buffer."""
    BUFFERS = auto()
    """Each is one already, and the property looks it up by its name."""
    VIEWS = auto()
    """The property evaluates their expressions anew."""


@dataclass(frozen=True)
class CanRebuildContainer(Claim):
    """A plain list, tuple or dict is only read once the constructor has filled it."""

    property: Property
    value: Span
    contents: Contents = Contents.TENSORS

    def prove(self, code: Codebase) -> None:
        reads, value = self.property.reads(code), code.node_at(self.value, ast.expr)
        items = list(_items_of(code, value))
        for read in reads:
            if self.property.defines(code, read) and (item := _item_added_by(code, read)):
                items.append(item)
                continue
            if not isinstance(value, ast.Tuple):
                _require_only_read(code, read)
            require_same_object(code, read)
            require_any_device(code, read)
        for item in items:
            if self.contents is Contents.TENSORS:
                require_types(code, item, TENSOR | NONE)
            elif self.contents is Contents.VIEWS:
                require_fixed_view(code, self.property.attribute, item)


def _items_of(code: Codebase, node: ast.expr) -> Iterator[ast.expr]:
    match node:
        case ast.List(items) | ast.Tuple(items):
            yield from items
        case ast.Dict(keys, items) if all(keys):
            yield from items
        case ast.ListComp(item) | ast.DictComp(_, item):
            yield item
        case ast.Call(ast.Name("list" | "tuple"), [ast.GeneratorExp(item) | ast.ListComp(item)], []):
            yield item
        case ast.Call(ast.Name("list" | "dict"), [], keywords) if all(each.arg for each in keywords):
            yield from (each.value for each in keywords)
        case ast.Name(name) if len(bindings := bindings_at(code, name, node)) == 1:
            made = code.parent(bindings[0])
            if not (
                isinstance(made, ast.Assign)
                and made.targets == bindings
                and scope_of(code, made) is scope_of(code, node)
            ):
                raise code.doubt(node, "is a container that other code may hold and change")
            yield from _items_of(code, made.value)
            for read in reads_of(code, name, node):
                if position(read) < position(node) and (added := _item_added_by(code, read)):
                    yield added
                elif read is not node:
                    _require_only_read(code, read)
        case _:
            raise code.doubt(node, "is not shown to be a plain list, tuple or dict")


def _item_added_by(code: Codebase, container: ast.AST) -> ast.expr | None:
    match code.parent(code.parent(container)):
        case ast.Call(ast.Attribute(receiver, "append"), [item]) | ast.Assign(
            [ast.Subscript(receiver)], item
        ):
            return item if receiver is container else None
    return None


def _require_only_read(code: Codebase, container: ast.AST) -> None:
    match parent := code.parent(container):
        case ast.Subscript(ctx=ast.Load()) | ast.Attribute(attr="items" | "values" | "keys" | "get"):
            return
        case ast.For() | ast.comprehension() | ast.Starred() | ast.BinOp() | ast.If() | ast.UnaryOp():
            return
        case (
            ast.Compare(_, [ast.In() | ast.NotIn()])
            | ast.Compare(_, _, [ast.Constant()])
            | ast.Assign([ast.Tuple()])
        ):
            return
        case ast.Call(function):
            dotted = library_name(code, function)
            if dotted.startswith("torch.") or dotted in api.READ_A_CONTAINER:
                return
    raise code.doubt(statement_of(code, parent), MAY_CHANGE)
