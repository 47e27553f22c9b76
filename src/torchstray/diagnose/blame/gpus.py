"""Blaming the line that put a tensor on another GPU than the model's."""

import ast
import re
from collections.abc import Iterator

import torch
from torch import nn

from torchstray.analysis.model_index import ModelIndex
from torchstray.analysis.source import calls_in, statement_at
from torchstray.analysis.tracing import lines_behind
from torchstray.diagnose.blame.attributes import stale_device
from torchstray.diagnose.blame.context import MismatchContext
from torchstray.diagnose.blame.variables import variable_for
from torchstray.diagnose.operands import converted_at_use
from torchstray.report.finding import Finding
from torchstray.rules import Rule, remedies
from torchstray.rules.names import UPLOADS
from torchstray.state.tags import device_of, site_of

_CURRENT_GPU = (
    '`cuda()` and "cuda" mean the current GPU, which is cuda:0 until it is set, wherever the model is.'
)


def blame_wrong_gpu(context: MismatchContext) -> Iterator[Finding]:
    """Blame the call that chose the GPU, and not the one that first made the tensor on the CPU."""
    if context.source.type == context.target.type and (
        finding := _between_parts(context) or _chosen(context)
    ):
        context.close_all()
        yield finding


def _between_parts(context: MismatchContext) -> Finding | None:
    """Where both GPUs hold weights by design, a copy from one to the other is missing."""
    given = context.original
    has_weight = any(isinstance(each.tensor, nn.Parameter) for each in given.operands)
    models = [*map(ModelIndex, context.running_modules[:1])] if has_weight else context.live_objects.models()
    devices = {device_of(each.value) for model in models for each in model.registered}
    statements = (statement_at(site_of(each.tensor)) for each in context.mismatch.misplaced)
    calls = (call for statement in statements for call in calls_in(statement) if chooses_device(call))
    if not {context.source, context.target} <= devices or any(map(_names_no_index, calls)):
        return None
    tensor, wanted = given.misplaced[0].tensor, given.device
    if isinstance(tensor, nn.Parameter):  # Data goes to the weights.
        data = next(each for each in given.operands if each.device == given.device)
        tensor, wanted = data.tensor, given.misplaced[0].device
    remedy = converted_at_use(context.stack, tensor, f'to("{wanted}")')
    name = variable_for(context, tensor)
    return context.error(
        context.used_at,
        rule=Rule.DEVICE_MISMATCH,
        message=f"{f'`{name}`' if name else 'a tensor'} is on {device_of(tensor)}, "
        f"but meets tensors on {wanted}",
        path=name,
        detail="Both GPUs hold weights, and a result stays on the GPU that computed it.",
        help=remedy or f'tensor.to("{wanted}")',
    )


def _chosen(context: MismatchContext) -> Finding | None:
    for operand in context.mismatch.misplaced:
        lines = lines_behind(operand.tensor, context.stack, lambda each: device_of(each) == context.source)
        for location, statement in lines:
            if calls := list(filter(chooses_device, calls_in(statement))):
                device = context.device_code(location)
                # As in `x, y = x.cuda(), y.cuda()`.
                calls = calls if isinstance(getattr(statement, "value", None), ast.Tuple) else calls[:1]
                subject = _subject(statement, calls[0])
                return stale_device(context, location) or context.error(
                    location,
                    rule=Rule.DEVICE_MISMATCH,
                    message=f"{subject} is put on {context.source}, but meets tensors on {context.target}",
                    detail=_CURRENT_GPU if _names_no_index(calls[0]) else "",
                    help=remedies.all_edited(statement, {call: redirected(call, device) for call in calls}),
                )
    return None


def _subject(statement: ast.stmt, call: ast.Call) -> str:
    """The variable that gets the call's result, if there is one."""
    match statement:
        case ast.Assign([ast.Name(name)], value) if value is call:
            return f"`{name}`"
    return "a tensor"


def chooses_device(node: ast.Call) -> bool:
    """Whether the call picks a device, as `x.cuda()` does. `x.to(y.device)` only follows another tensor."""
    given = _device_argument(node)
    if given is None:
        return remedies.called_name(node) == "cuda" or "torch.cuda." in ast.unparse(node.func)
    text = ast.unparse(given)
    if _names_dtype(text):
        return False
    return not text.endswith(".device") or text.startswith(("self.device", "args.", "config.", "cfg."))


def _names_dtype(code: str) -> bool:
    """As `torch.long` and `x.dtype` do, and `torch.float16 if half else torch.float32`."""
    first = re.match(r"torch\.(\w+)", code)
    return "dtype" in code or (first is not None and isinstance(vars(torch).get(first[1]), torch.dtype))


def _device_argument(call: ast.Call) -> ast.expr | None:
    named = [keyword.value for keyword in call.keywords if keyword.arg == "device"]
    return next(iter(named or call.args[: remedies.called_name(call) in UPLOADS]), None)


def _names_no_index(call: ast.Call) -> bool:
    given = _device_argument(call)
    return given is None or getattr(given, "value", None) == "cuda"


def redirected(call: ast.Call, device: str) -> str:
    """A call that `chooses_device`, with another choice."""
    if (given := _device_argument(call)) is not None:
        return remedies.edited(ast.Expr(call), given, device)
    match call.func:
        case ast.Attribute(receiver, "cuda"):
            return remedies.then(receiver, f"to({device})")
    return remedies.then(call, f"to({device})")
