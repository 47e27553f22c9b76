"""What autocast, `GradScaler` and 16-bit tensors do not allow."""

import ast
from contextlib import suppress

import torch

from torchstray.analysis.source import own_nodes, statement_at, tree_of
from torchstray.analysis.stack import is_installed
from torchstray.devices.refusals.facts import dtype_name
from torchstray.diagnose.refusals.context import RefusalContext, operands_of, replaced
from torchstray.report.finding import Finding, Location
from torchstray.rules import Rule, remedies
from torchstray.state.tags import site_of

_IN_FLOAT32 = {"half": "float", "float16": "float32", "HalfTensor": "FloatTensor"}


def blame_cross_entropy(context: RefusalContext) -> Finding:
    call, in_float32 = context.node, None
    if isinstance(call, ast.Call) and context.layers_between in (0, 1):
        operands = context.refused.operands
        narrow = [part for part, given in zip(call.args, operands, strict=False) if given.dtype.itemsize < 4]
        in_float32 = context.with_each(narrow, "float()")
    return context.finding(
        Rule.UNSAFE_MIXED_PRECISION,
        "binary cross entropy runs under autocast",
        context.inside(f'torch.autocast("{context.refused.device.type}", enabled=False)', in_float32),
        detail="Its gradient can overflow float16, so autocast refuses it. It is better still to drop the "
        "sigmoid before it, and use `BCEWithLogitsLoss` or `binary_cross_entropy_with_logits`.",
    )


def blame_scaled_weights(context: RefusalContext) -> Finding:
    weight = context.refused.operands[0]
    if weight.dtype is torch.bfloat16:
        at, remedy = _without_scaling(context)
        detail = "bfloat16 has the range of float32, and needs no scaling."
    else:
        at, remedy = _in_float32(context, site_of(weight))
        detail = (
            "Keep the weights that are trained in float32. Autocast makes float16 copies as it needs them."
        )
    message = f"`GradScaler` cannot unscale the gradients of {dtype_name(weight.dtype)} weights"
    return context.finding(Rule.UNSAFE_MIXED_PRECISION, message, remedy, at, detail=detail)


def _without_scaling(context: RefusalContext) -> tuple[Location | None, str]:
    for location, call in context.calls_to({"GradScaler"}):
        if statement := statement_at(location):
            return location, remedies.edited(statement, call, f"{ast.unparse(call.func)}(enabled=False)")
    return None, "scaler = torch.amp.GradScaler(enabled=False)"


def _in_float32(context: RefusalContext, made_at: Location | None) -> tuple[Location | None, str]:
    """The line that made the weight, if it names float16. Otherwise the nearest before it that casts."""
    made_at = made_at if made_at and not is_installed(made_at.file) else context.location
    tree = tree_of(made_at.file) if made_at else None
    if made_at is not None and tree is not None:
        statements = [
            node for node in ast.walk(tree) if isinstance(node, ast.stmt) and node.lineno <= made_at.line
        ]
        for statement in sorted(statements, key=lambda each: -each.lineno):
            if "autocast" not in ast.unparse(statement) and (casts := _float16_in(statement)):
                return Location(made_at.file, statement.lineno), remedies.quoted(replaced(statement, casts))
    return None, "model.float()  # before the optimizer is built"


def _float16_in(statement: ast.stmt) -> dict[ast.expr, str]:
    return {
        node: remedies.then(node.value, _IN_FLOAT32[node.attr])
        for node in (() if hasattr(statement, "body") else own_nodes(statement))
        if isinstance(node, ast.Attribute) and node.attr in _IN_FLOAT32
    }


def blame_overflow(context: RefusalContext) -> Finding:
    value, dtype = context.refused.overflow or (0.0, torch.float16)
    tensors = context.tensor_parts(lambda tensor: tensor.dtype is dtype)
    is_named = tensors and isinstance(tensors[0], ast.Name | ast.Attribute)
    of = remedies.then(tensors[0], "dtype") if is_named else dtype
    limit = f"torch.finfo({of}).{'min' if value < 0 else 'max'}"
    numbers = [part for part in operands_of(context.node) if _number(context, part) == value]
    return context.finding(
        Rule.UNSAFE_MIXED_PRECISION,
        f"{value:g} does not fit in {dtype_name(dtype)}",
        context.edited(dict.fromkeys(numbers, limit)) or f"{limit}  # in place of {value:g}",
        detail=f"Its largest number is {torch.finfo(dtype).max:g}. Under autocast, the result of a matrix "
        "product or a convolution has 16 bits.",
    )


def _number(context: RefusalContext, part: ast.expr) -> object:
    with suppress(ValueError, TypeError):
        return ast.literal_eval(part)
    return value if type(value := context.value(part)) in (int, float) else None
