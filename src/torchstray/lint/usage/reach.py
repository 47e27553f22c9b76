"""Why no run of a project gets to a line."""

import ast
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from torchstray.lint.classes import Class, decorators_of
from torchstray.lint.codebase import Codebase, Span
from torchstray.lint.flow.torch_names import PLAIN_DECORATORS
from torchstray.lint.usage.options import Outcome, outcome_of
from torchstray.rules.names import FORWARD_PASSES, MODULE_CONVERSIONS

_CALLED_BY_TORCH = frozenset(
    {*FORWARD_PASSES, *MODULE_CONVERSIONS, "train", "eval", "_apply", "right_inverse"}
    | {"reset_parameters", "_reset_parameters", "_conv_forward", "_sa_block", "_mha_block", "_ff_block"}
    | {"state_dict", "load_state_dict", "get_extra_state", "set_extra_state"}
    | {"_save_to_state_dict", "_load_from_state_dict"}
)
_LEAVE = (ast.Return, ast.Raise, ast.Continue, ast.Break)
_MAX_CALLERS_DEEP = 4
_USUALLY_PASSED = re.compile(r"training|grad_enabled|step|epoch|__name__|^\w+ is not None$")


def why_never_run(span: Span, code: Codebase) -> str | None:
    node: ast.AST = code.node_at(span, ast.AST)
    return _why_not_reached(node, code, ())


def conditions_of(span: Span, code: Codebase) -> list[str]:
    """The tests on the way there whose outcome is open, apart from those that most jobs pass at times."""
    node: ast.AST = code.node_at(span, ast.AST)
    found = []
    for parent in code.ancestors(node):
        for test, needed in _guard_of_arm(node, parent):
            if outcome_of(test, code) is None:
                found.append(ast.unparse(test if needed else ast.UnaryOp(ast.Not(), test)))
        node = parent
    return [text for text in found if not _USUALLY_PASSED.search(text)]


def _why_not_reached(node: ast.AST, code: Codebase, callees: tuple[ast.AST, ...]) -> str | None:
    """`callees` are the methods whose callers are being searched for."""
    for test, needed in _guards(node, code):
        match outcome_of(test, code):
            case Outcome(holds, option) if holds != needed:
                return f"It depends on `{option}`, which the project never sets that way."
    for outer in code.ancestors(node):
        if isinstance(outer, ast.FunctionDef) and _is_uncalled(outer, code, callees):
            return f"Nothing that the project runs calls `{outer.name}`."
        if isinstance(outer, ast.ClassDef) and _is_unnamed(outer, code):
            return f"Nothing in the project names `{outer.name}`."
    return None


def _guards(node: ast.AST, code: Codebase) -> Iterator[tuple[ast.expr, bool]]:
    """The tests that come before `node`, each with the outcome that leads to it."""
    for parent in code.ancestors(node):
        yield from _guard_of_arm(node, parent)
        body = getattr(parent, "body", None)
        if isinstance(body, list) and node in body and not isinstance(parent, ast.Module | ast.ClassDef):
            for earlier in body[: body.index(node)]:
                if isinstance(earlier, ast.If) and isinstance(earlier.body[-1], _LEAVE):
                    code.adopt(code.file_of(parent), earlier.test)
                    yield earlier.test, False
        node = parent


def _guard_of_arm(node: ast.AST, parent: ast.AST) -> Iterator[tuple[ast.expr, bool]]:
    """If `node` is in an arm of `parent`, the test and the outcome that leads there."""
    if isinstance(parent, ast.IfExp) and node is not parent.test:
        yield parent.test, node is parent.body
    elif isinstance(parent, ast.If) and node is not parent.test:
        yield parent.test, node in parent.body


def _is_uncalled(method: ast.FunctionDef, code: Codebase, callees: tuple[ast.AST, ...]) -> bool:
    if method in callees:
        return True  # Calling itself does not start it.
    name = method.name
    if len(callees) > _MAX_CALLERS_DEEP or _may_have_unseen_callers(method, code):
        return False
    callers = (
        node
        for file in code.load(code.search(name), name)
        for node in code.mentions(name, file)
        if isinstance(node, ast.Attribute | ast.Name)
    )
    return all(map(partial(_why_not_reached, code=code, callees=(*callees, method)), callers))


def _is_unnamed(node: ast.ClassDef, code: Codebase) -> bool:
    """Whether a module is left over in a file whose other classes the project imports by name."""
    file = code.file_of(node)
    cls, path = Class.of(file, node), Path(file.source.name)
    if not cls.is_module or node.decorator_list or _plain(node.name) == _plain(path.stem):
        return False  # A registry may find it, or a loader that goes by the file's name.
    word = rf"\b{node.name}\b"
    if len(re.findall(word, file.source.text)) > len(re.findall(word, file.source.lines_of(node))):
        return False
    if len(code.search(node.name)) > 1 or code.is_in_docs_or_settings(node.name):
        return False
    if code.search(path.stem, rf"{re.escape(path.stem)} import \*|getattr\([\w.]*{re.escape(path.stem)},"):
        return False
    others = (each.name for each in file.tree.body if isinstance(each, ast.ClassDef) and each is not node)
    return any(code.search(name, rf"{re.escape(path.stem)} import [^\n]*\b{name}\b") for name in others)


def _plain(name: str) -> str:
    return name.replace("_", "").lower()


def _may_have_unseen_callers(method: ast.FunctionDef, code: Codebase) -> bool:
    """A function or a plain class is there for a library's users. A module's entrance is `forward`."""
    name, owner = method.name, code.parent(method)
    if not isinstance(owner, ast.ClassDef) or name in _CALLED_BY_TORCH or name.endswith("__"):
        return True
    cls = Class.of(code.file_of(owner), owner)
    if not cls.is_module or cls.may_have_hooks or decorators_of(method) - PLAIN_DECORATORS:
        return True
    is_looked_up = any("getattr(self, f" in each.file.source.lines_of(each.node) for each in cls.lineage)
    in_a_string_or_example = code.search(name, rf"""["']{name}["']|>>>[^\n]*\.{name}\(""")
    return bool(is_looked_up or in_a_string_or_example) or code.is_in_docs_or_settings(f".{name}(")
