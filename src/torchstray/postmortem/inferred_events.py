"""What a simulation would have seen happen, recovered from the source of the stopped frames."""

import ast
from collections.abc import Iterator
from dataclasses import replace
from types import FrameType

from torch import Tensor, nn

from torchstray.analysis.history import Creation, history_of
from torchstray.analysis.scopes import Scope, failing_node, is_a
from torchstray.analysis.source import binding_of, function_at, names_read_at, tree_of
from torchstray.analysis.stack import Phase, is_installed, receiver_of
from torchstray.postmortem.operand_sources import OperandSource


def creations_of(operands: list[OperandSource], in_model: bool) -> list[Creation]:
    phase = Phase.FORWARD if in_model else Phase.OUTSIDE
    return list(
        dict.fromkeys(
            Creation(operand.site, operand.operation, phase, 0) for operand in operands if operand.site
        )
    )


def layers_built(stack: list[FrameType]) -> Iterator[Creation]:
    """The layers that a running module's method built and then called."""
    for frame in _own(stack):
        call = failing_node(frame)
        if not isinstance(call, ast.Call) or frame.f_code.co_name == "__init__":
            continue
        layer, scope = call.func, Scope.of(frame)
        if isinstance(layer, ast.Name):
            layer, scope = scope.assignment(layer.id) or (layer, scope)
        kind = scope.value(layer.func) if isinstance(layer, ast.Call) else None
        if is_a(kind, type) and issubclass(kind, nn.Module) and is_a(receiver_of(frame), nn.Module):  # type: ignore[arg-type]
            yield Creation(
                replace(scope.location, line=layer.lineno), "empty", Phase.CONSTRUCTING_IN_FORWARD, 0
            )


def note_dropped_moves(stack: list[FrameType]) -> None:
    """Record each `x.to(device)` that stands alone between the assignment of `x` and its failing use."""
    for frame in _own(stack):
        scope = Scope.of(frame)
        here, read = scope.location, names_read_at(scope.location)
        body = function_at(here) or tree_of(here.file)
        for node in ast.walk(body) if body else ():
            match node:
                case ast.Expr(ast.Call(ast.Attribute(ast.Name(name) as moved, "to" | "cuda"))) if (
                    name in read
                ):
                    tensor, bound = scope.value(moved), binding_of(name, replace(here, line=here.line - 1))
                    site = replace(here, line=node.lineno)
                    is_between = (bound.line if bound else 0) < site.line < here.line
                    if is_a(tensor, Tensor) and is_between and function_at(site) is function_at(here):
                        history_of(tensor).dropped_move = site


def _own(stack: list[FrameType]) -> list[FrameType]:
    return [frame for frame in stack if not is_installed(frame.f_code.co_filename)]
