"""Proofs about one attribute of a module class, which the claims share."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from torchstray.lint.classes import Class
from torchstray.lint.codebase import Codebase, Span
from torchstray.lint.safety.calls import class_at, family
from torchstray.lint.safety.inference import types_of
from torchstray.lint.safety.module_uses import Access, accesses_to
from torchstray.lint.safety.names import NamePattern
from torchstray.lint.safety.value_types import Types
from torchstray.lint.safety.variables import is_read, statement_of

_CHANGES_SHAPE_OR_GRAD = frozenset({"requires_grad_", "squeeze_", "unsqueeze_", "t_", "transpose_"})


@dataclass(frozen=True)
class ModuleAttribute:
    owner: Span
    """The class that the fix edits."""
    name: str

    def cls(self, code: Codebase) -> Class:
        return class_at(code, code.node_at(self.owner, ast.ClassDef))

    def accesses(self, code: Codebase, name: NamePattern | None = None) -> list[Access]:
        """Those to this attribute, or to another of the same objects."""
        wanted = name or NamePattern(self.name)
        return [each for each in accesses_to(code, self.cls(code)) if each.name.may_be(wanted)]

    def require_not_in_a_class(self, code: Codebase, but: Class | None = None) -> None:
        """No class of the family has a method, a property or a class attribute of this name."""
        for cls in family(code, self.cls(code)):
            if self.name in cls.own and cls is not but:
                raise code.doubt(cls.node, f"defines `{self.name}` too")

    def require_free(self, code: Codebase, name: NamePattern) -> None:
        """The fix may add an attribute of that name."""
        for access in self.accesses(code, name):
            if access.name.suffix is None or not is_lookup(access):
                raise code.doubt(access.node, "may use a name that the fix adds")
        for cls in family(code, self.cls(code)):
            if any(name.may_be(NamePattern(member)) for member in cls.own):
                raise code.doubt(cls.node, "defines a name that the fix adds")


def is_lookup(access: Access) -> bool:
    """Whether it only reads the attribute, and gives None at worst if that is missing."""
    match access.node:
        case ast.Call(ast.Name("getattr"), [_, _] | [_, _, ast.Constant(None)]):
            return True
    return is_read(access.node)


def span_of_statement(code: Codebase, node: ast.AST) -> Span:
    return Span.of(code.file_of(node), statement_of(code, node))


def require_types(code: Codebase, node: ast.expr, allowed: Types, what: str = "a dense tensor") -> None:
    if not types_of(code, node) <= allowed:
        raise code.doubt(node, f"is not shown to be {what}")


def taken_from(code: Codebase, node: ast.AST) -> Iterator[ast.Attribute | ast.Subscript]:
    """The attributes and items that are taken from `node`: `.a` and `[0]` of `x.a()[0]`."""
    for parent in code.ancestors(node):
        if isinstance(parent, ast.Attribute | ast.Subscript) and parent.value is node:
            yield parent
        elif not (isinstance(parent, ast.Call) and parent.func is node):
            return
        node = parent


def require_unwritten(code: Codebase, node: ast.AST) -> None:
    """The expression around `node` does not change it."""
    for part in taken_from(code, node):
        if not is_read(part) or getattr(part, "attr", "").endswith("_"):
            raise code.doubt(statement_of(code, part), "changes it in place")


def require_same_object(code: Codebase, node: ast.AST) -> None:
    """The expression around `node` changes at most the elements of the tensor, which its views see too."""
    for part in taken_from(code, node):
        if isinstance(part, ast.Attribute) and (not is_read(part) or part.attr in _CHANGES_SHAPE_OR_GRAD):
            raise code.doubt(statement_of(code, part), "changes one of the two names, and not the other")
