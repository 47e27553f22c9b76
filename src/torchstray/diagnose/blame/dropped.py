"""Blaming a move of a tensor whose result the program threw away."""

import ast
from collections.abc import Iterator

from torchstray.analysis.source import (
    dropped_move_at,
    enclosing,
    statement_at,
)
from torchstray.diagnose.blame.context import MismatchContext, history_for
from torchstray.report.finding import Finding, Location
from torchstray.rules import Rule


def blame_dropped_move(context: MismatchContext) -> Iterator[Finding]:
    for memory in context.candidates():
        site = history_for(memory).dropped_move
        match dropped_move_at(site):
            case ast.Call(func=ast.Attribute(value=receiver)) as call:
                context.close(memory)
                while isinstance(receiver, ast.Call) and isinstance(receiver.func, ast.Attribute):
                    receiver = receiver.func.value
                name = ast.unparse(receiver)
                held = (
                    reference.path for model in context.models() for reference in model.references_to(memory)
                )
                yield context.error(
                    site,
                    rule=Rule.DISCARDED_MOVE,
                    message=f"the moved copy of `{name}` is thrown away, so it is still on {context.source}",
                    path=next(held, name),
                    detail="A module moves in place, but a tensor's `to` and `cuda` return a new tensor.",
                    help=_kept(name, call, site),
                )


def _kept(name: str, call: ast.Call, site: Location | None) -> str:
    for scope in reversed(enclosing(site)):
        if isinstance(scope, ast.For) and ast.unparse(scope.target) == name:
            items = ast.unparse(scope.iter)
            if isinstance(scope.iter, ast.Name):
                return f"{items} = [{ast.unparse(call)} for {name} in {items}]  # instead of the loop"
            if items.endswith(".parameters()"):
                move = ast.unparse(call).removeprefix(name)
                return f"{items.removesuffix('.parameters()')}{move}  # instead of the loop"
    match statement_at(site):
        case ast.Assign():
            return f"{name} = {ast.unparse(call)}  # and then return it, or store it where `{name}` came from"
        case ast.Expr(ast.ListComp(generators=[loop]) as moved):
            return f"{ast.unparse(loop.iter)} = {ast.unparse(moved)}"
        case ast.Expr(ast.Tuple(parts) as moved):
            names = (ast.unparse(part).rpartition("(")[0].rpartition(".")[0] for part in parts)
            return f"{', '.join(names)} = {ast.unparse(moved)}"
    return f"{name} = {ast.unparse(call)}"
