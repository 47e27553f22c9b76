"""Blaming a move of a tensor whose result the program threw away."""

import ast
from collections.abc import Iterator

from torchstray.analysis.source import dropped_move_at, enclosing
from torchstray.diagnose.blame.context import MismatchContext, history_for
from torchstray.report.finding import Finding
from torchstray.rules import Rule, remedies
from torchstray.state.reference import ReferenceKind


def blame_dropped_move(context: MismatchContext) -> Iterator[Finding]:
    for memory in context.candidates():
        site = history_for(memory).dropped_move
        match dropped_move_at(site):
            case ast.Call(func=ast.Attribute(value=receiver)) as call:
                context.close(memory)
                while isinstance(receiver, ast.Call) and isinstance(receiver.func, ast.Attribute):
                    receiver = receiver.func.value
                name = ast.unparse(receiver)
                held = [each for model in context.models() for each in model.references_to(memory)][:1]
                is_parameter = any(each.slot is ReferenceKind.PARAMETER for each in held)
                yield context.error(
                    site,
                    rule=Rule.DISCARDED_MOVE,
                    message=f"the moved copy of `{name}` is thrown away, so it is still on {context.source}",
                    path=held[0].path if held else name,
                    help=remedies.keep_result(name, call, enclosing(site), is_parameter=is_parameter),
                )
