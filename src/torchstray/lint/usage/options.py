"""The values that a project gives to an option, and what they make of a test."""

import ast
import operator
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torchstray.lint.classes import Class
from torchstray.lint.codebase import Codebase
from torchstray.rules.names import FORWARD_PASSES

_COMPARISONS: dict[type[ast.cmpop], Callable[[Any, Any], bool]] = {
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.In: lambda value, choices: value in choices,
    ast.NotIn: lambda value, choices: value not in choices,
}
_MAX_RELAYS = 4
"""Through how many calls an option is followed."""


class _AnyValueError(Exception):
    """The source does not show which values an expression has."""


@dataclass(frozen=True)
class Outcome:
    holds: bool
    option: str
    """The one that settles it."""


def outcome_of(test: ast.expr, code: Codebase) -> Outcome | None:
    """How a test comes out in every call that the project makes. None if it may come out either way."""
    match test:
        case ast.UnaryOp(ast.Not(), inner):
            outcome = outcome_of(inner, code)
            return outcome and Outcome(not outcome.holds, outcome.option)
        case ast.BoolOp(joiner, parts):
            outcomes = [outcome_of(part, code) for part in parts]
            decisive = [each for each in outcomes if each and each.holds == isinstance(joiner, ast.Or)]
            return decisive[0] if decisive else outcomes[0] if all(outcomes) else None
        case ast.Compare(subject, [comparison], [other]):
            compare = _COMPARISONS[type(comparison)]
            return _outcome(subject, lambda value: compare(value, ast.literal_eval(other)), code)
    return _outcome(test, bool, code)


def _outcome(subject: ast.expr, holds: Callable[[object], bool], code: Codebase) -> Outcome | None:
    if isinstance(subject, ast.Name | ast.Attribute):
        with suppress(_AnyValueError, TypeError, ValueError):  # The last two come from the comparison.
            results = set(map(holds, _values(subject, code, _MAX_RELAYS)))
            if len(results) == 1:
                return Outcome(results.pop(), ast.unparse(subject).removeprefix("self."))
    return None


def _values(node: ast.expr | None, code: Codebase, relays: int) -> list[object]:
    match node:
        case ast.Constant(value):
            return [value]
        case ast.Name(name) if relays:
            return _arguments(_around(node, ast.FunctionDef, code), name, code, relays - 1)
        case ast.Attribute(ast.Name("self"), name):
            return _values(_kept_option(_around(node, ast.ClassDef, code), name, code), code, relays)
    raise _AnyValueError


def _around(node: ast.AST, kind: type[ast.AST], code: Codebase) -> Any:
    for outer in code.ancestors(node):
        if isinstance(outer, kind):
            return outer
    raise _AnyValueError


def _kept_option(cls: ast.ClassDef, name: str, code: Codebase) -> ast.Name:
    """The `option` of `self.name = option`, if nothing else can assign to the attribute."""
    stores = [
        code.parent(node)
        for node in code.walk(cls)
        if isinstance(node, ast.Attribute) and node.attr == name and not isinstance(node.ctx, ast.Load)
    ]
    match stores:
        case [ast.Assign(value=ast.Name() as option)] if not _may_be_set_elsewhere(cls, name, code):
            return option
    raise _AnyValueError


def _may_be_set_elsewhere(cls: ast.ClassDef, name: str, code: Codebase) -> bool:
    """By a subclass, or from outside. Each pattern starts with a literal, which is quick to search for."""
    return bool(
        code.search(cls.name, rf"class \w+\([^)]*\b{cls.name}\b")
        or code.search(name, rf"\.{name}(?<!self\.{name})\s*=[^=]")
        or code.search("setattr(", rf"""setattr\([^\n]*["']{name}["']""")
    )


def _arguments(function: ast.FunctionDef, name: str, code: Codebase, relays: int) -> list[object]:
    """The values that the project's calls give to a parameter."""
    callee = _callee(function, code)
    position, default = _parameter(function, name, code)
    calls = _calls_of(callee, code)
    given = [_argument(call, name, position) or default for call in calls]
    is_open = not calls or callee.decorator_list or any(map(_has_double_star, calls))
    if is_open or code.is_in_docs_or_settings(callee.name):
        if _is_named_elsewhere(name, callee, code):
            raise _AnyValueError
        given.append(default)
    return [value for each in given for value in _values(each, code, relays)]


def _callee(function: ast.FunctionDef, code: Codebase) -> ast.ClassDef | ast.FunctionDef:
    """What its callers name. Those of `forward`, or of a library's hook, cannot be found."""
    owner = code.parent(function)
    if not isinstance(owner, ast.ClassDef):
        return function
    if function.name == "__init__":
        return owner
    may_be_a_hook = Class.of(code.file_of(owner), owner).may_have_hooks
    if may_be_a_hook or function.name in FORWARD_PASSES or function.name.endswith("__"):
        raise _AnyValueError
    return function


def _parameter(function: ast.FunctionDef, name: str, code: Codebase) -> tuple[int | None, ast.expr | None]:
    """Its position in a call and its default, if the function keeps what it is given."""
    signature = function.args
    positional = [each.arg for each in signature.posonlyargs + signature.args]
    defaults = dict(zip([each.arg for each in signature.kwonlyargs], signature.kw_defaults, strict=True))
    defaults |= dict.fromkeys(positional) | dict(
        zip(positional[::-1], signature.defaults[::-1], strict=False)
    )
    is_replaced = any(
        isinstance(node, ast.Name) and node.id == name and not isinstance(node.ctx, ast.Load)
        for node in code.walk(function)
    )
    if name not in defaults or is_replaced:
        raise _AnyValueError
    passed = positional[1:] if positional[:1] in (["self"], ["cls"]) else positional
    return passed.index(name) if name in passed else None, defaults[name]


def _argument(call: ast.Call, name: str, position: int | None) -> ast.expr | None:
    if any(isinstance(each, ast.Starred) for each in call.args):
        raise _AnyValueError
    if position is not None and position < len(call.args):
        return call.args[position]
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), None)


def _calls_of(callee: ast.ClassDef | ast.FunctionDef, code: Codebase) -> list[ast.Call]:
    """Any other mention, as a value or as a base class, may end in a call that passes anything."""
    calls = []
    for file in code.load(code.search(callee.name), callee.name):
        for node in code.mentions(callee.name, file):
            match code.parent(node):
                case ast.Call(function) as call if function is node:
                    calls.append(call)
                case ast.Call(ast.Name("super" | "isinstance")):
                    pass
                case _ if isinstance(node, ast.Name | ast.Attribute) or getattr(node, "asname", None):
                    raise _AnyValueError
    return calls


def _has_double_star(call: ast.Call) -> bool:
    return any(keyword.arg is None for keyword in call.keywords)


def _is_named_elsewhere(name: str, callee: ast.ClassDef | ast.FunctionDef, code: Codebase) -> bool:
    """Whether any other part of the project has the word, or the flag that stands for it."""
    file, flag = code.file_of(callee), f"--{name.replace('_', '-')}"
    is_elsewhere_in_file = file.source.text.count(name) > file.source.lines_of(callee).count(name)
    is_in_other_source = code.search(name) != [file.source.name] or bool(code.search(flag, flag))
    return is_elsewhere_in_file or is_in_other_source or code.is_in_docs_or_settings(name)
