"""Help that converts one operand of the user's failing line, such as `np.mean(losses.cpu())`."""

import ast
from types import FrameType

from torch import Tensor

from torchstray.analysis.model_index import ModelIndex
from torchstray.analysis.scopes import UNKNOWN, Scope, failing_node, is_a
from torchstray.analysis.source import statement_at
from torchstray.analysis.stack import location_of, user_frame
from torchstray.compat.storage import memory_of
from torchstray.rules import remedies
from torchstray.state.tags import device_of


def converted_at_use(stack: list[FrameType], tensor: Tensor, conversion: str) -> str | None:
    """The user's running statement, with a method call such as `cpu()` on what gives the tensor."""
    frame = user_frame(stack)
    if frame is None or (statement := statement_at(location_of(frame))) is None:
        return None
    scope = Scope.of(frame)
    operands = [(node, scope.value(node)) for node in _operands(failing_node(frame))]
    for node, value in operands:
        if is_a(value, Tensor) and memory_of(value) is memory_of(tensor):
            return remedies.edited(statement, node, remedies.then(node, conversion))
        if type(value) in (list, tuple) and ModelIndex(value).references_to(memory_of(tensor)):
            return remedies.edited(statement, node, f"[each.{conversion} for each in {ast.unparse(node)}]")
    # It is computed on this line, or else a library has made it from one of the operands.
    computed = (node for node, value in operands if value is UNKNOWN)
    alike = (node for node, value in operands if is_a(value, Tensor) and _are_alike(value, tensor))
    found = next(alike, None) if frame is not stack[0] else None
    found = found or next(computed, None)
    return remedies.edited(statement, found, remedies.then(found, conversion)) if found else None


def _are_alike(one: Tensor, other: Tensor) -> bool:
    return (one.shape, one.dtype, device_of(one)) == (other.shape, other.dtype, device_of(other))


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
