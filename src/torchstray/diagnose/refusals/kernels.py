"""Operations that the device cannot do at all, or not with these arguments and settings."""

import ast

import torch
from torch import nn

from torchstray.analysis.scopes import is_a
from torchstray.analysis.source import statement_at
from torchstray.devices.events import Cause
from torchstray.diagnose.refusals.context import RefusalContext, operands_of
from torchstray.report.finding import Finding
from torchstray.rules import Rule, remedies

MATH_KERNEL = "torch.nn.attention.SDPBackend.MATH"
_WAYS_AROUND = {
    "_nested_tensor_from_mask": "torch.backends.mha.set_fastpath_enabled(False)  # before this line",
    "quantized": "model(x.cpu())  # keep a quantized model and its inputs on the CPU",
}
"""By how an operator's name starts, for those that torch calls deep inside a layer."""


def blame_missing_kernel(context: RefusalContext) -> Finding:
    lack = (
        "has no kernel for {}"
        if context.refused.cause is Cause.NO_KERNEL
        else "refuses these arguments of {}"
    )
    message = f"{context.backend} {lack.format(context.subject)}"
    known = (remedy for start, remedy in _WAYS_AROUND.items() if context.refused.operation.startswith(start))
    return context.finding(Rule.UNSUPPORTED_OPERATION, message, next(known, None) or on_the_cpu(context))


def on_the_cpu(context: RefusalContext) -> str:
    """The statement, with the refused call made on copies on the CPU."""
    back, call = f"to({context.device})", context.node
    parts = context.tensor_parts() if context.is_direct or _calls_layer_without_state(context) else []
    if not parts:
        return f"layer(x.cpu()).{back}  # for what calls `{context.refused.operation}`, kept on the CPU"
    if isinstance(call, ast.Call) and remedies.called_name(call).endswith("_"):
        copy = ast.unparse(call).replace(ast.unparse(parts[0]), remedies.then(parts[0], "cpu()"), 1)
        return str(context.edited({call: remedies.then(parts[0], f"copy_({copy})")}))
    if context.has_one_result:
        return str(context.with_each(parts, "cpu()", back))
    return f"{context.with_each(parts, 'cpu()')}  # then .{back} on each result that goes back"


def _calls_layer_without_state(context: RefusalContext) -> bool:
    """A layer's weights would stay on the device."""
    if context.layers_between != 1 or not isinstance(context.node, ast.Call):
        return False
    if is_a(layer := context.value(context.node.func), nn.Module):
        return not [*layer.parameters(), *layer.buffers()]
    return len(context.refused.operands) == 1


def blame_attention_setting(context: RefusalContext) -> Finding:
    """The line that leaves out the math kernel, which takes any operands."""
    at, remedy = None, "torch.backends.cuda.enable_math_sdp(True)  # before this line"
    settings = context.calls_to({"sdpa_kernel", "sdp_kernel", "enable_math_sdp"})
    for location, call in settings if len(settings) == 1 else filter(context.encloses, settings):
        if statement := statement_at(location):
            at, remedy = location, remedies.edited(statement, call, _with_math(call))
    return context.finding(
        Rule.UNSUPPORTED_OPERATION,
        "none of the attention kernels that are switched on takes these operands",
        remedy,
        at,
        detail="The math kernel takes any operands, but needs more memory.",
    )


def _with_math(call: ast.Call) -> str:
    function = ast.unparse(call.func)
    if not function.endswith("sdpa_kernel"):
        return f"{function}({'' if function.endswith('sdp_kernel') else True})"
    given = next(iter(call.args), call.keywords[0].value if call.keywords else ast.List([]))
    if isinstance(given, ast.Name):
        return f"{function}({MATH_KERNEL})"
    kernels = given.elts if isinstance(given, ast.List | ast.Tuple) else [given]
    return f"{function}([{', '.join([*map(ast.unparse, kernels), MATH_KERNEL])}])"


def blame_pinning(context: RefusalContext) -> Finding:
    call, remedy = context.node, None
    if isinstance(call, ast.Call) and any(each.arg == "pin_memory" for each in call.keywords):
        kept = [each for each in call.keywords if each.arg != "pin_memory"]
        remedy = context.edited({call: ast.unparse(ast.Call(call.func, call.args, kept))})
    return context.finding(
        Rule.UNSUPPORTED_OPERATION,
        f"`pin_memory=True` is given for a tensor on {context.backend}",
        remedy or "pin_memory=False",
        detail="Pinning speeds up a copy from the CPU, so only a tensor on the CPU can be pinned.",
    )


def blame_collective(context: RefusalContext) -> Finding:
    """A collective writes into its tensor, so the copy needs a name."""
    tensor = context.refused.operands[0]
    named = (part for part in operands_of(context.node) if context.value(part) is tensor)
    name = next(map(ast.unparse, named), "tensor")
    rule, remedy = Rule.UNSUPPORTED_OPERATION, f"{name} = {name}.{{}}  # before this line"
    if "ReduceOp.B" in str(context.refused.error):
        remedy = "op=torch.distributed.ReduceOp.MAX  # for `or` of flags, and MIN for `and`"
    elif tensor.layout is not torch.strided:
        remedy = remedy.format("to_dense()")
    elif "contiguous" in str(context.refused.error) or "dense" in str(context.refused.error):
        rule, remedy = Rule.NON_CONTIGUOUS_TENSOR, remedy.format("contiguous()")
    else:
        rule, remedy = (
            Rule.UNSUPPORTED_DTYPE,
            remedy.format("float()" if tensor.dtype is torch.bool else "int()"),
        )
    message = f"NCCL refuses this {context.subject}"
    return context.finding(
        rule, message, remedy, detail="gloo, which runs collectives on the CPU, is less strict."
    )
