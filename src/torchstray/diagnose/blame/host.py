"""Blaming a call that needs on the CPU a tensor that is on the device, as `numpy()` does."""

import ast

from torchstray.analysis.source import calls_in, statement_at
from torchstray.diagnose.blame.context import MismatchContext
from torchstray.diagnose.blame.settings import blame_pinning, with_setting
from torchstray.diagnose.operands import converted_at_use
from torchstray.report.finding import Finding
from torchstray.rules import Rule, remedies


def blame_missing_download(context: MismatchContext) -> Finding:
    if pinning := blame_pinning(context):
        return pinning
    operation, is_array = context.mismatch.operation, "numpy" in str(context.mismatch.error)
    operands = (each.tensor for each in context.mismatch.misplaced[:1])
    remedy = _all_downloaded(statement_at(context.used_at)) if is_array else None
    remedy = remedy or next((converted_at_use(context.stack, tensor, "cpu()") for tensor in operands), None)
    finding = context.error(
        context.used_at,
        rule=Rule.DEVICE_MISMATCH,
        message=f"`{operation}` needs its tensor on the CPU, and gets one on {context.source}",
        help=remedy or ("tensor.detach().cpu().numpy()" if is_array else "tensor.cpu()"),
    )
    return with_setting(context, finding)


def _all_downloaded(statement: ast.stmt | None) -> str | None:
    """The statement with a `.cpu()` before each `.numpy()` that lacks one, if several do."""
    edits: dict[ast.AST, str] = {}
    for call in calls_in(statement):
        match call.func:
            case ast.Attribute(receiver, "numpy") if ".cpu()" not in ast.unparse(receiver):
                edits[receiver] = remedies.then(receiver, "cpu()")
    return remedies.all_edited(statement, edits) if statement and len(edits) > 1 else None
