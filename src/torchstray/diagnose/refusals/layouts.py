"""Tensors whose strides the CPU takes, and the device does not."""

import ast

from torchstray.analysis.scopes import is_a
from torchstray.diagnose.refusals.context import RefusalContext, operands_of
from torchstray.report.finding import Finding
from torchstray.rules import Rule, remedies


def blame_state(context: RefusalContext) -> Finding:
    """The state of a recurrent layer, which is every tensor of its call but the first."""
    call, changes = context.node, {}
    if isinstance(call, ast.Call) and context.layers_between == 1:
        tensors = context.tensor_parts()
        for part in operands_of(ast.Call(ast.Name(""), call.args[1:], call.keywords)):
            if is_a(context.value(part), tuple | list):
                changes[part] = f"tuple(each.contiguous() for each in {ast.unparse(part)})"
            elif part in tensors:
                changes[part] = remedies.then(part, "contiguous()")
    return context.finding(
        Rule.NON_CONTIGUOUS_TENSOR,
        f"the initial state of this {context.refused.operation.partition('_')[0].upper()} is not contiguous",
        context.edited(changes) or "state = state.contiguous()  # before it goes into the layer",
        detail="cuDNN needs it in one piece. A slice of the batch, a transpose or an `expand` is not.",
    )


def blame_view(context: RefusalContext) -> Finding:
    remedy = None
    match context.node:
        case ast.Call(ast.Attribute(receiver, "view") as method):
            remedy = context.edited({method: remedies.then(receiver, "reshape")})
    return context.finding(
        Rule.NON_CONTIGUOUS_TENSOR,
        f"this `view` works on the CPU, and fails on {context.backend}",
        remedy or "x.reshape(...)  # in place of x.view(...)",
        detail="`reshape` copies if it has to.",
    )
