"""Blaming a trace that was made on one device, and is run on another."""

import ast

from torchstray.analysis.source import calls_in, statement_at
from torchstray.analysis.stack import is_installed
from torchstray.devices.events import TraceMismatch
from torchstray.diagnose.blame.context import MismatchContext
from torchstray.diagnose.findings import format_location
from torchstray.report.finding import Finding
from torchstray.rules import Rule, remedies

_ADVICE = "torch.jit.trace(model.to(device), example.to(device))  # where the file is made"


def blame_trace(context: MismatchContext, mismatch: TraceMismatch) -> Finding:
    """Blame the call of `trace`, or the line that runs a trace from a file."""
    made_at = next((each for each in mismatch.made_at if not is_installed(each.file)), None)
    tensor = f"the tensor made at {format_location(made_at)}" if made_at else "a tensor"
    return context.error(
        mismatch.traced_at or context.used_at,
        rule=Rule.FROZEN_DEVICE,
        message=f"the trace keeps {tensor} on {mismatch.traced_on}, but is run on {mismatch.device}",
        help=_traced_on_device(mismatch) or _ADVICE,
    )


def _traced_on_device(mismatch: TraceMismatch) -> str | None:
    statement = statement_at(mismatch.traced_at)
    call = next((each for each in calls_in(statement) if remedies.called_name(each) == "trace"), None)
    if statement is None or call is None or len(call.args) < 2:
        return None

    def moved(node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Tuple | ast.List):
            return ast.Tuple(list(map(moved, node.elts)))
        return ast.Name(remedies.then(node, f'to("{mismatch.device}")'))

    target, examples, *rest = call.args
    arguments = [moved(target) if mismatch.is_module else target, moved(examples), *rest]
    return remedies.edited(statement, call, ast.unparse(ast.Call(call.func, arguments, call.keywords)))
