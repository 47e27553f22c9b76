"""The names that a statement binds and reads."""

import ast

from torchstray.analysis.source import Function


def arguments_of(function: Function) -> list[str]:
    arguments = function.args
    return [each.arg for each in (*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs)]


def sets(node: ast.stmt, code: str) -> bool:
    """Whether the statement gives a value to `x` or `self.x`."""
    return code in targets_of(node) or code in map(ast.unparse, getattr(node, "targets", ()))


def targets_of(node: ast.stmt) -> list[str]:
    """The variables that a statement binds by itself, apart from its body."""
    match node:
        case ast.Assign(targets=targets):
            pass
        case ast.AnnAssign(target=target, value=ast.expr()) | ast.For(target=target):
            targets = [target]
        case ast.With(items=items):
            targets = [item.optional_vars for item in items if item.optional_vars]
        case ast.FunctionDef():
            return [name for name in arguments_of(node) if name != "self"]
        case _:
            return []
    return [name for target in targets for name in bound_in(target)]


def bound_in(node: ast.AST) -> list[str]:
    return [
        each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)
    ]


def read_in(node: ast.AST) -> set[str]:
    return {
        each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Load)
    }
