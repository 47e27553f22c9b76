"""Reading from the source of a running call which tensor it takes its device from."""

import ast
import functools
from types import CodeType, FrameType

from torch import Tensor

from torchstray.analysis.scopes import Scope, is_a, node_at
from torchstray.analysis.source import binding_of, statement_at
from torchstray.report.finding import Location
from torchstray.rules.remedies import called_name


def device_given_by(frame: FrameType | None) -> Tensor | None:
    """`x`, if the frame is in a call such as `torch.zeros(3, device=x.device)` or `y.to(x)`."""
    leader = _leader(frame.f_code, frame.f_lasti) if frame else None
    tensor = Scope.of(frame).value(leader) if frame and leader else None
    return tensor if is_a(tensor, Tensor) else None


@functools.lru_cache(maxsize=1024)
def _leader(code: CodeType, offset: int) -> ast.expr | None:
    call = node_at(code, offset)
    if not isinstance(call, ast.Call):
        return None
    given = [keyword.value for keyword in call.keywords if keyword.arg == "device"]
    given += call.args[:1] if called_name(call) in ("to", "type_as") else []
    if not given:
        return None
    device = _definition(given[0], Location(code.co_filename, call.lineno))
    return device.value if isinstance(device, ast.Attribute) and device.attr == "device" else given[0]


def _definition(node: ast.expr, here: Location) -> ast.expr:
    """`x.device`, for `device` after `device = x.device`, also as a part of a tuple."""
    match statement_at(binding_of(node.id, here)) if isinstance(node, ast.Name) else None:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
            pairs = zip(targets, values, strict=False)
            return next((value for target, value in pairs if ast.unparse(target) == ast.unparse(node)), node)
        case ast.Assign([ast.Name()], value):
            return value
    return node
