"""When an attribute can become a property, which makes its value anew from buffers at each use."""

import ast
from dataclasses import dataclass

from torchstray.lint.codebase import Codebase, Span
from torchstray.lint.safety.attributes import (
    ModuleAttribute,
    is_lookup,
    require_same_object,
)
from torchstray.lint.safety.calls import class_of_self
from torchstray.lint.safety.module_uses import Access
from torchstray.lint.safety.names import NamePattern
from torchstray.lint.safety.variables import position, scope_of, statement_of

MAY_CHANGE = "may change it, and the property would lose the change"


@dataclass(frozen=True)
class Property:
    attribute: ModuleAttribute
    definition: tuple[Span, ...]
    """The statements of the constructor that give the attribute its value."""
    new_names: tuple[NamePattern, ...] = ()
    sources: tuple[NamePattern, ...] = ()
    """The module's other attributes that the property reads."""

    def reads(self, code: Codebase, *, updated_in_place: bool = False) -> list[ast.AST]:
        """All that reads the attribute, if nothing after the definition assigns it or its sources."""
        attribute, reads = self.attribute, list[ast.AST]()
        accesses = [each for each in attribute.accesses(code) if each.name not in self.sources]
        attribute.require_not_in_a_class(code)
        for name in self.new_names:
            attribute.require_free(code, name)
        for access in accesses:
            if is_lookup(access):
                _require_no_identity_test(code, access.node)
                reads.append(access.node)
            elif not (self.defines(code, access.node) or (updated_in_place and _is_updated(code, access))):
                raise code.doubt(
                    statement_of(code, access.node), f"may set, test or delete `{attribute.name}`"
                )
        for access in (each for name in self.sources for each in attribute.accesses(code, name)):
            if is_lookup(access):
                require_same_object(code, access.node)
            elif not (_is_updated(code, access) or self._comes_first(code, access)):
                raise code.doubt(
                    statement_of(code, access.node),
                    f"may replace a tensor of which `{attribute.name}` keeps the old one",
                )
        return reads

    def defines(self, code: Codebase, node: ast.AST) -> bool:
        file = code.file_of(node)
        return any(
            isinstance(each, ast.stmt) and Span.of(file, each) in self.definition
            for each in code.ancestors(node)
        )

    def _comes_first(self, code: Codebase, access: Access) -> bool:
        """Whether a constructor makes this assignment before the definition ends."""
        cls, function = self.attribute.cls(code), scope_of(code, access.node)
        last = code.node_at(self.definition[-1], ast.stmt)
        if function is scope_of(code, last):
            return position(access.node) < position(last) or self.defines(code, access.node)
        return (
            getattr(function, "name", "") == "__init__"
            and class_of_self(code, access.receiver) in cls.lineage[1:]
        )


def _require_no_identity_test(code: Codebase, read: ast.AST) -> None:
    match test := code.parent(read):
        case ast.Compare(_, [ast.Is() | ast.IsNot()], [other]) if not isinstance(other, ast.Constant):
            raise code.doubt(test, "tests its identity, and the property makes a new object each time")


def _is_updated(code: Codebase, access: Access) -> bool:
    """`self.count += 1` changes a tensor in place, and assigns the same tensor again."""
    parent = code.parent(access.node)
    return isinstance(parent, ast.AugAssign) and not isinstance(parent.op, ast.MatMult)
