"""Blaming a call that needs on the CPU a tensor that is on the device, as `numpy()` does."""

import ast

from torch import Tensor

from torchstray.analysis.model_index import ModelIndex
from torchstray.analysis.scopes import UNKNOWN, Scope, failing_node, is_a
from torchstray.analysis.source import statement_at
from torchstray.analysis.stack import location_of
from torchstray.compat.storage import memory_of
from torchstray.diagnose.blame.context import MismatchContext
from torchstray.diagnose.blame.settings import blame_pinning, with_setting
from torchstray.report.finding import Finding
from torchstray.rules import Rule, remedies


def blame_missing_download(context: MismatchContext) -> Finding:
    if pinning := blame_pinning(context):
        return pinning
    operation, is_array = context.mismatch.operation, "numpy" in str(context.mismatch.error)
    finding = context.error(
        context.used_at,
        rule=Rule.DEVICE_MISMATCH,
        message=f"`{operation}` needs its tensor on the CPU, and gets one on {context.source}",
        help=_downloading(context) or ("tensor.detach().cpu().numpy()" if is_array else "tensor.cpu()"),
    )
    return with_setting(context, finding)


def _downloading(context: MismatchContext) -> str | None:
    """The user's statement, with `.cpu()` on the operand that is on the device."""
    frame = next((each for each in context.stack if location_of(each) == context.used_at), None)
    statement = statement_at(context.used_at)
    if frame is None or statement is None or not context.mismatch.misplaced:
        return None
    tensor, scope = context.mismatch.misplaced[0].tensor, Scope.of(frame)
    operands = [(node, scope.value(node)) for node in _operands(failing_node(frame))]
    for node, value in operands:
        if is_a(value, Tensor) and memory_of(value) is memory_of(tensor):
            return remedies.edited(statement, node, remedies.then(node, "cpu()"))
        if type(value) in (list, tuple) and ModelIndex(value).references_to(memory_of(tensor)):
            return remedies.edited(statement, node, f"[each.cpu() for each in {ast.unparse(node)}]")
    unknown = [node for node, value in operands if value is UNKNOWN]
    return remedies.edited(statement, unknown[0], remedies.then(unknown[0], "cpu()")) if unknown else None


def _operands(node: ast.AST | None) -> list[ast.expr]:
    match node:
        case ast.Call(ast.Attribute(receiver, "numpy" | "pin_memory" | "__array__")):
            return [receiver]
        case ast.Call(args=arguments, keywords=keywords):
            given = [*arguments, *(keyword.value for keyword in keywords)]
            return [each for each in given if not isinstance(each, ast.Starred)]
        case ast.BinOp(left, _, right) | ast.Compare(left, _, [right]):
            return [left, right]
        case ast.Assign(value=value) | ast.AugAssign(value=value) | ast.Subscript(slice=value):
            return [value]
    return []
