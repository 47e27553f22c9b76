"""When a plain attribute, or a constant of a class, can become a non-persistent buffer."""

import ast
from dataclasses import dataclass

from torchstray.lint.classes import Class
from torchstray.lint.codebase import Codebase, Span
from torchstray.lint.safety.attributes import ModuleAttribute, is_lookup, require_types, span_of_statement
from torchstray.lint.safety.calls import class_of_self, family, subclasses
from torchstray.lint.safety.inference import types_assigned_to
from torchstray.lint.safety.names import NamePattern
from torchstray.lint.safety.tensor_uses import require_any_device
from torchstray.lint.safety.value_types import ANY_TENSOR, NONE, TENSOR
from torchstray.lint.safety.variables import scope_of, statement_of
from torchstray.lint.safety.verdict import Claim


@dataclass(frozen=True)
class CanBeBuffer(Claim):
    """The attribute is always a dense tensor or None, is registered before it is set, and may move."""

    attribute: ModuleAttribute
    in_constructor: frozenset[Span]
    """The assignments that the constructor makes. The fix registers the buffer at the first on each path."""
    later: frozenset[Span]
    """The other assignments that the linter followed."""

    def prove(self, code: Codebase) -> None:
        accesses = self.attribute.accesses(code)
        self.attribute.require_not_in_a_class(code)
        for access in accesses:
            node = access.node
            if is_lookup(access):
                if not self.in_constructor and any(
                    isinstance(each, ast.Try) for each in code.ancestors(node)
                ):
                    raise code.doubt(node, "may rely on the attribute being missing")
                require_any_device(code, node)
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                self._require_fits(code, node)
            else:
                raise code.doubt(statement_of(code, node), f"may set, test or delete `{self.attribute.name}`")

    def _require_fits(self, code: Codebase, target: ast.Attribute) -> None:
        statement, span = statement_of(code, target), span_of_statement(code, target)
        # Assigned, a Parameter takes the buffer's place. Given to `register_buffer`, it would not train.
        allowed = NONE | (TENSOR if span in self.in_constructor else ANY_TENSOR)
        types = types_assigned_to(code, target)
        if not types <= allowed:
            what = "a Parameter" if types <= ANY_TENSOR | NONE else "something other than a dense tensor"
            raise code.doubt(statement, f"may assign {what}")
        cls = class_of_self(code, target.value)
        if cls and span not in self.in_constructor | self.later and not isinstance(statement, ast.AugAssign):
            is_subclass = cls in subclasses(code, self.attribute.cls(code))[1:]
            call = base_constructor_call(cls)
            if not (
                is_subclass
                and call
                and scope_of(code, target) is cls.own["__init__"].node
                and call.lineno < statement.lineno
            ):
                raise code.doubt(statement, "may run before the buffer is registered")


@dataclass(frozen=True)
class CanCopyToBuffer(Claim):
    """A class's constant is never replaced, so its methods can read a buffer of the same tensor."""

    attribute: ModuleAttribute
    buffer: str
    value: Span
    reads: frozenset[Span]
    """Those that the fix turns to the buffer."""

    def prove(self, code: Codebase) -> None:
        cls = self.attribute.cls(code)
        for access in self.attribute.accesses(code):
            if not is_lookup(access):
                raise code.doubt(statement_of(code, access.node), "may replace the constant")
        self.attribute.require_not_in_a_class(code, but=cls)
        self.attribute.require_free(code, NamePattern(self.buffer))
        require_types(code, code.node_at(self.value, ast.expr), TENSOR)
        for each in family(code, cls):
            if each is not cls and "__init__" in each.own and not _starts_with_base_constructor(each, cls):
                raise code.doubt(each.node, "may read the buffer before it is registered")
        for read in self.reads:
            require_any_device(code, code.node_at(read, ast.Attribute))


def base_constructor_call(cls: Class) -> ast.stmt | None:
    """The `super().__init__(...)` that the class's own constructor always runs."""
    for statement in getattr(cls.own["__init__"].node, "body", ()) if "__init__" in cls.own else ():
        match statement:
            case ast.Expr(ast.Call(ast.Attribute(ast.Call(ast.Name("super"), given), "__init__"))):
                is_own = not given or ast.unparse(given[0]) == cls.name
                return statement if is_own else None
    return None


def _starts_with_base_constructor(subclass: Class, base: Class) -> bool:
    call = base_constructor_call(subclass)
    return (
        base in subclass.lineage
        and call is not None
        and call in getattr(subclass.own["__init__"].node, "body", ())[:2]
    )
