"""Giving each object a buffer of a tensor that its class holds."""

import ast

from torchstray.lint.classes import Class, decorators_of, last_part
from torchstray.lint.codebase import Span
from torchstray.lint.diagnostic import Fix
from torchstray.lint.fixes.buffers import seen_risk
from torchstray.lint.fixes.rewrite import NoSureEditError, Rewrite, require
from torchstray.lint.flow.trace import UseKind
from torchstray.lint.flow.values import Data
from torchstray.lint.safety.attributes import ModuleAttribute
from torchstray.lint.safety.buffer_claims import CanCopyToBuffer, base_constructor_call
from torchstray.lint.strays import StaticStray


def as_buffer_of_each_object(stray: StaticStray) -> Fix:
    """The class keeps its attribute for other readers. Its own methods read the buffer in its place."""
    cls, name, value = stray.store.owner, stray.slot.name, stray.expression
    if cls is None or value is None or not cls.is_module or type(stray.store.value) is not Data:
        raise NoSureEditError
    require(name in cls.own and not name.startswith("__") and not stray.slot.did(UseKind.NEEDS_CPU))
    rewrite, reads = Rewrite(cls.file), _reads_in_methods(cls, name)
    taken = {getattr(node, "attr", "") for each in cls.lineage for node in ast.walk(each.node)} | {
        *cls.members
    }
    buffer = next(
        (each for each in (f"_{name.lower().lstrip('_')}", f"{name.lower()}_buffer") if each not in taken),
        None,
    )
    if buffer is None or not reads:
        raise NoSureEditError
    for read in reads:
        rewrite.replace(read, f"self.{buffer}")
    _register_first(cls, f'self.register_buffer("{buffer}", self.{name}, persistent=False)', rewrite)
    attribute = ModuleAttribute(Span.of(cls.file, cls.node), name)
    spans = frozenset(Span.of(cls.file, read) for read in reads)
    return rewrite.fix(
        seen_risk(stray) or CanCopyToBuffer(attribute, buffer, Span.of(cls.file, value), spans)
    )


def _reads_in_methods(cls: Class, name: str) -> list[ast.Attribute]:
    methods = [
        node
        for node in cls.node.body
        if isinstance(node, ast.FunctionDef)
        and not node.name.startswith(("__init", "__new"))
        and [each.arg for each in node.args.args[:1]] == ["self"]
        and "staticmethod" not in decorators_of(node)
    ]
    nodes = [node for method in methods for statement in method.body for node in ast.walk(statement)]
    require(
        not any(
            isinstance(node, ast.JoinedStr | ast.ClassDef) and name in ast.unparse(node) for node in nodes
        )
    )
    owners = ("self", cls.name, "type(self)", "self.__class__")
    found = [
        node
        for node in nodes
        if isinstance(node, ast.Attribute) and node.attr == name and ast.unparse(node.value) in owners
    ]
    require(all(isinstance(node.ctx, ast.Load) for node in found))
    return found


def _register_first(cls: Class, line: str, rewrite: Rewrite) -> None:
    if call := base_constructor_call(cls):
        rewrite.insert_after(call, line)
        return
    require("__init__" not in cls.members and [*map(last_part, cls.foreign_bases)] == ["Module"])
    require(not cls.node.decorator_list)
    first = next(node for node in cls.node.body if isinstance(node, ast.FunctionDef))
    rewrite.add_method_before(first, f"def __init__(self):\n\tsuper().__init__()\n\t{line}")
