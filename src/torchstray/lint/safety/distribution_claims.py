"""When a stored distribution can become a property."""

import ast
from dataclasses import dataclass

from torchstray.lint.codebase import Codebase, Span
from torchstray.lint.safety.attributes import (
    require_types,
)
from torchstray.lint.safety.calls import call_of, library_name
from torchstray.lint.safety.properties import MAY_CHANGE, Property
from torchstray.lint.safety.tensor_uses import require_any_device
from torchstray.lint.safety.value_types import NUMBER, TENSOR
from torchstray.lint.safety.variables import bindings_at, is_read, position, reads_of, statement_of
from torchstray.lint.safety.verdict import Claim

_DISTRIBUTION_METHODS = frozenset(
    {"sample", "rsample", "log_prob", "entropy", "cdf", "icdf", "inv", "log_abs_det_jacobian"}
)


@dataclass(frozen=True)
class CanRebuildDistribution(Claim):
    """A distribution is only sampled and evaluated, and its arguments never change behind it."""

    property: Property
    calls: tuple[Span, ...]
    tensors: tuple[Span, ...]
    """The arguments that become buffers."""
    numbers: tuple[Span, ...]
    """Those that become buffers of one number."""

    def prove(self, code: Codebase) -> None:
        for read in self.property.reads(code):
            _require_only_evaluated(code, read)
            require_any_device(code, read)
        for span in self.numbers:
            require_types(code, code.node_at(span, ast.expr), NUMBER, "a number")
        for span in self.calls:
            call = code.node_at(span, ast.Call)
            if not library_name(code, call.func).startswith("torch.distributions."):
                raise code.doubt(call, "is not one of torch's distributions, and may keep state")
        for span in self.tensors:
            argument = code.node_at(span, ast.expr)
            require_types(code, argument, TENSOR)
            _require_unshared(code, argument)


def _require_unshared(code: Codebase, argument: ast.expr) -> None:
    """A distribution may keep a result of its argument, which a later change in place would not reach."""
    match argument:
        case ast.Name(name):
            reads = reads_of(code, name, argument)
            made = [getattr(code.parent(each), "value", None) for each in bindings_at(code, name, argument)]
            is_own = all(isinstance(each, ast.Call | ast.BinOp) for each in made)
            if is_own and all(
                each is argument or _is_only_an_operand(code, each, argument) for each in reads
            ):
                return
        case ast.Call() | ast.BinOp():
            return
    raise code.doubt(argument, "is a tensor that other code holds, and may change")


def _is_only_an_operand(code: Codebase, read: ast.Name, argument: ast.expr) -> bool:
    parent = code.parent(read)
    is_earlier_item = (
        isinstance(parent, ast.Subscript) and not is_read(parent) and position(read) < position(argument)
    )
    is_like = isinstance(parent, ast.Call) and ast.unparse(parent.func).endswith("_like")
    return isinstance(parent, ast.BinOp) or is_earlier_item or is_like


def _require_only_evaluated(code: Codebase, distribution: ast.AST) -> None:
    match parent := code.parent(distribution):
        case ast.Attribute(attr=name) if name in _DISTRIBUTION_METHODS and call_of(code, parent):
            return
        case ast.Attribute(ctx=ast.Load()) if isinstance(code.parent(parent), ast.BinOp):
            return
        case ast.Call(function) if function is distribution or library_name(code, function).startswith(
            "torch."
        ):
            return
        case ast.Assign([ast.Name(name) as target]):
            for read in reads_of(code, name, target):
                _require_only_evaluated(code, read)
            return
    raise code.doubt(statement_of(code, parent), MAY_CHANGE)
