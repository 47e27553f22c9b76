"""Calls that the device has no kernel for in the dtypes of their operands."""

import ast

import torch

from torchstray.devices.refusals.facts import dtype_name
from torchstray.devices.refusals.widening import SIXTEEN_BIT
from torchstray.diagnose.refusals.context import RefusalContext, operands_of
from torchstray.diagnose.refusals.kernels import on_the_cpu
from torchstray.report.finding import Finding
from torchstray.rules import Rule, remedies
from torchstray.rules.names import UPLOADS

_FLOAT64_NAMES = {"float64": "float32", "double": "float", "complex128": "complex64", "cdouble": "cfloat"}


def blame_dtype(context: RefusalContext) -> Finding:
    operands = context.refused.operands
    dtype = next((each.dtype for each in operands if each.dtype in SIXTEEN_BIT), None)
    dtype = dtype or (operands[0].dtype if operands else None)
    parts = context.tensor_parts(lambda tensor: tensor.dtype is dtype) if context.is_direct else []
    if dtype in SIXTEEN_BIT:
        remedy = context.with_each(parts, "float()") or "x = x.float()  # for the operands of this operation"
        detail = "Compute this step in float32."
    elif dtype and not (dtype.is_floating_point or dtype.is_complex):
        back = f"to({dtype})" if context.has_one_result else ""
        remedy = context.with_each(parts, "double()", back) or on_the_cpu(context)
        detail = "The CPU has a kernel for it. float64 holds whole numbers exactly up to 2**53."
    else:
        remedy, detail = on_the_cpu(context), Rule.UNSUPPORTED_DTYPE.explanation
    named = dtype_name(dtype) if dtype else "this dtype"
    message = f"{context.backend} cannot run {context.subject} on {named}"
    return context.finding(Rule.UNSUPPORTED_DTYPE, message, remedy, detail=detail)


def blame_mixed_dtypes(context: RefusalContext) -> Finding:
    dtypes = list(dict.fromkeys(each.dtype for each in context.refused.operands))
    first, remedy = dtypes[0], None
    if context.is_direct:
        others = context.tensor_parts(
            lambda tensor: tensor.dtype in dtypes[1:] and tensor.is_floating_point()
        )
        remedy = context.with_each(others, f"to({first})")
    elif context.layers_between == 1 and first in SIXTEEN_BIT:
        inputs = context.tensor_parts(lambda tensor: tensor.dtype is first)
        remedy = context.with_each(inputs, "float()", f"to({first})")
    return context.finding(
        Rule.UNSUPPORTED_DTYPE,
        f"{context.backend} cannot run {context.subject} on {' and '.join(map(dtype_name, dtypes))} together",
        remedy or f"model.to({first})  # or cast the input to the dtype of the weights",
        detail="The CPU converts one of them. On the device they must have one dtype.",
    )


def blame_float64(context: RefusalContext) -> Finding:
    return context.finding(
        Rule.UNSUPPORTED_DTYPE,
        f"{context.backend} has no float64",
        _in_float32(context) or "x = x.float()  # on the CPU, before it goes to the device",
        detail="NumPy's arrays are float64 by default, and so are the tensors that are made from them.",
    )


def copies_a_dtype(context: RefusalContext) -> bool:
    """Whether it is like `torch.ones(n, dtype=x.dtype)`, where float64 follows from an earlier fault."""
    return any(isinstance(part, ast.Attribute) and part.attr == "dtype" for part in operands_of(context.node))


def blame_type_name(context: RefusalContext) -> Finding:
    remedy = None
    match context.node:
        case ast.Call(ast.Attribute(tensor, "type"), [ast.Call(ast.Attribute(other, "type"), [])]) as call:
            remedy = context.edited({call: remedies.then(tensor, f"type_as({ast.unparse(other)})")})
    return context.finding(
        Rule.UNSUPPORTED_OPERATION,
        f"`type` does not take the name of a type of {context.backend}",
        remedy or "x.to(other.device, other.dtype)  # in place of x.type(other.type())",
        detail="Only the CPU and CUDA have types such as `torch.FloatTensor`.",
    )


def _in_float32(context: RefusalContext) -> str | None:
    call = context.node
    if not isinstance(call, ast.Call):
        return None
    named = [each for each in (call.func, *operands_of(call)) if getattr(each, "attr", "") in _FLOAT64_NAMES]
    if named:
        return context.edited({each: _renamed(each) for each in named})
    if isinstance(call.func, ast.Attribute) and call.func.attr in UPLOADS:
        return context.with_each([call.func.value], "float()")
    if context.is_direct and any(keyword.arg == "device" for keyword in call.keywords):
        keywords = [each for each in call.keywords if each.arg != "dtype"]
        keywords.append(ast.keyword("dtype", ast.Name(str(torch.float32))))
        return context.edited({call: remedies.quoted(ast.Call(call.func, call.args, keywords))})
    wide = context.tensor_parts(lambda tensor: tensor.dtype is torch.float64)
    return context.with_each(wide, "float()")


def _renamed(node: ast.expr) -> str:
    assert isinstance(node, ast.Attribute)
    return ast.unparse(ast.Attribute(node.value, _FLOAT64_NAMES[node.attr]))
