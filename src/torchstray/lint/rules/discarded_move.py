"""`tensor.to(device)` as a statement, whose result is thrown away."""

import ast
import re
from collections.abc import Iterator

from torchstray.lint.diagnostic import Diagnostic, Fix, diagnose
from torchstray.lint.fixes.rewrite import Rewrite, require
from torchstray.lint.flow.trace import DroppedMove, Trace
from torchstray.lint.flow.values import MemberKind
from torchstray.lint.harm import GUESSED, LIKELY, PROVED, Harm, harm_of
from torchstray.lint.rules.context import RuleContext, attempt
from torchstray.lint.safety.device_claims import CanKeepMove
from torchstray.lint.safety.verdict import Unsafe
from torchstray.rules import Rule, remedies

_MODEL_OR_LOSS = re.compile(r"(?:model|net|criterion|(?<!ctc_)loss|entropy)\w*$", re.IGNORECASE)


def check(context: RuleContext) -> Iterator[Diagnostic]:
    for move in context.trace.dropped_moves:
        receiver = getattr(move.call.func, "value", None)
        if not move.receiver.tensor or not isinstance(receiver, ast.Name | ast.Attribute | ast.Subscript):
            continue
        name = ast.unparse(receiver)
        harm = _harm(move, receiver, context.trace)
        is_parameter = move.receiver.role is MemberKind.PARAMETER
        yield diagnose(
            Rule.DISCARDED_MOVE,
            harm.severity,
            move.site,
            f"the result of moving `{name}` is thrown away",
            help=remedies.keep_result(
                name, move.call, (move.scope, move.site.node), is_parameter=is_parameter
            ),
            is_guess=harm.is_guess,
            fix=attempt(_assign, move, receiver),
        )


def _harm(move: DroppedMove, receiver: ast.expr, trace: Trace) -> Harm:
    """What comes of the tensor's staying where it was."""
    data = move.receiver
    if move.casts or data.on_model_device or (data.storage and data.storage.role):
        return GUESSED
    if data.sources:
        return max(
            harm_of([use for origin in data.sources for use in origin.uses]),
            GUESSED,
            key=lambda each: each.rank,
        )
    if data in trace.layer_inputs:
        return PROVED if data.made_on_cpu else LIKELY
    return LIKELY if _reaches_a_model(receiver, move) else GUESSED


def _reaches_a_model(receiver: ast.expr, move: DroppedMove) -> bool:
    calls = (
        node for node in ast.walk(move.scope) if isinstance(node, ast.Call) and node.lineno > receiver.lineno
    )
    return any(
        _MODEL_OR_LOSS.search(ast.unparse(call.func)) and ast.unparse(receiver) in map(ast.unparse, call.args)
        for call in calls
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
    return rewrite.fix(
        Unsafe("the call also casts, which changes results")
        if move.casts
        else CanKeepMove(rewrite.span(move.call))
    )


def _is_local_and_read_again(receiver: ast.Name, move: DroppedMove) -> bool:
    return move.local and any(
        isinstance(node, ast.Name) and node.id == receiver.id and node.lineno > receiver.lineno
        for node in ast.walk(move.scope)
    )


def _is_assigned_somewhere(receiver: ast.expr, move: DroppedMove) -> bool:
    text = ast.unparse(receiver)
    return isinstance(receiver, ast.Attribute) and f"{text} = " in move.site.file.source.text
