"""`tensor.to(device)` as a statement, whose result is thrown away."""

import ast
from collections.abc import Iterator

from torchstray.lint.diagnostic import Diagnostic, Fix, diagnose
from torchstray.lint.fixes.rewrite import Rewrite, require
from torchstray.lint.flow.trace import DroppedMove
from torchstray.lint.flow.values import MemberKind
from torchstray.lint.rules.context import RuleContext, attempt
from torchstray.report.finding import Severity
from torchstray.rules import Rule, remedies


def check(context: RuleContext) -> Iterator[Diagnostic]:
    for move in context.trace.dropped_moves:
        receiver = getattr(move.call.func, "value", None)
        if not move.receiver.tensor or not isinstance(receiver, ast.Name | ast.Attribute | ast.Subscript):
            continue
        name = ast.unparse(receiver)
        registered = move.receiver.storage is not None and move.receiver.storage.role is not None
        is_parameter = move.receiver.role is MemberKind.PARAMETER
        yield diagnose(
            Rule.DISCARDED_MOVE,
            Severity.WARNING if registered or move.receiver.on_model_device or move.casts else Severity.ERROR,
            move.site,
            f"the result of moving `{name}` is thrown away",
            help=remedies.keep_result(
                name, move.call, (move.scope, move.site.node), is_parameter=is_parameter
            ),
            fix=attempt(_assign, move, receiver),
        )


def _assign(move: DroppedMove, receiver: ast.expr) -> Fix:
    # An assignment would make an ordinary tensor of a trainable one, or fail on a tuple or a property.
    require(move.receiver.role is not MemberKind.PARAMETER and not move.receiver.grad)
    if isinstance(receiver, ast.Name):
        require(_is_local_and_read_again(receiver, move))
    else:
        require(_is_assigned_somewhere(receiver, move))
    rewrite = Rewrite(move.site.file)
    start = rewrite.source.start(move.site.node)
    rewrite.splice(start, start, f"{ast.unparse(receiver)} = ")
    return rewrite.fix("The fix is unsafe: the call also casts, which changes results." if move.casts else "")


def _is_local_and_read_again(receiver: ast.Name, move: DroppedMove) -> bool:
    return move.local and any(
        isinstance(node, ast.Name) and node.id == receiver.id and node.lineno > receiver.lineno
        for node in ast.walk(move.scope)
    )


def _is_assigned_somewhere(receiver: ast.expr, move: DroppedMove) -> bool:
    text = ast.unparse(receiver)
    return isinstance(receiver, ast.Attribute) and f"{text} = " in move.site.file.source.text
