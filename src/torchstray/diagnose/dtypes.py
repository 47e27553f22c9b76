"""Blaming the tensor that kept its dtype when its model was cast, or when autocast changed the others'."""

import ast
import re
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from torchstray.analysis.model_index import ModelIndex
from torchstray.analysis.scopes import Scope, failing_node, is_a, node_that_made
from torchstray.analysis.source import calls_in, function_at, own_nodes, statement_at
from torchstray.analysis.spelling import models_at
from torchstray.analysis.stack import receivers, user_frame, user_location
from torchstray.analysis.strays import stray_around
from torchstray.analysis.tracing import lines_behind, scope_at
from torchstray.compat.storage import memory_of
from torchstray.devices.events import Failure
from torchstray.devices.refusals.widening import SIXTEEN_BIT
from torchstray.diagnose.findings import finding_at, finding_for, first_line
from torchstray.diagnose.operands import converted_at_use
from torchstray.diagnose.watches.live_objects import LiveObjects
from torchstray.report.finding import Finding, Location, Severity
from torchstray.rules import Rule, remedies
from torchstray.rules.names import UPLOADS
from torchstray.state.reference import Reference, ReferenceKind
from torchstray.state.tags import device_of, site_of

_CLASH = re.compile(r"dtype|scalar type|Input type|same type|types? .*match", re.IGNORECASE)
_WIDENING = ("float", "double")


def blame_dtype(failure: Failure, stack: list[FrameType], live_objects: LiveObjects) -> Finding | None:
    """None unless the call failed over 16-bit and wider operands. Other clashes fail on the CPU too."""
    operands = [t for t in failure.operands if t.is_floating_point() and device_of(t).type != "cpu"]
    narrow = next((each.dtype for each in operands if each.dtype in SIXTEEN_BIT), None)
    if narrow is None or len({each.dtype for each in operands}) < 2 or not _CLASH.search(str(failure.error)):
        return None
    evidence = {"used_at": user_location(stack), "raises": first_line(failure.error)}
    models = [*map(ModelIndex, receivers(stack, nn.Module)[:1]), *live_objects.models()]
    weights = [each for each in operands if isinstance(each, nn.Parameter)]
    # Data goes to the weights' dtype, and without weights in the call to the model's.
    wanted = weights[0].dtype if weights else narrow
    model = next((each for each in models if any(_is_weight(r, narrow) for r in each.registered)), None)
    odd = next((each for each in operands if each.dtype != wanted), None)
    if model is None or odd is None:
        return _not_autocast(operands, stack, evidence)
    if wanted != narrow:
        return _Clash(model, weights[0], narrow, stack, evidence).blame_layer(models, live_objects)
    return _Clash(model, odd, narrow, stack, evidence).blame()


def _is_weight(reference: Reference, dtype: torch.dtype) -> bool:
    return reference.slot is ReferenceKind.PARAMETER and reference.value.dtype == dtype


@dataclass(frozen=True)
class _Clash:
    model: ModelIndex
    """The one that was cast."""
    odd: Tensor
    """The operand of another dtype."""
    wanted: torch.dtype
    stack: list[FrameType]
    evidence: dict[str, Any]

    def blame(self) -> Finding:
        """Follow the operand back to a tensor of the model's, a call that chose the dtype, or an input."""
        held = [each for each in self.model.tensors if self._is_alike(each.value)]
        for reference in held:
            if memory_of(reference.value) is memory_of(self.odd):
                return self._blame_held(reference)
        for location, statement in lines_behind(self.odd, self.stack, self._is_alike):
            read = {node.attr for node in own_nodes(statement) if isinstance(node, ast.Attribute)}
            for reference in (each for each in held if each.attribute.key in read):
                return self._blame_held(reference)
            if call := next(filter(_keeps_default_dtype, calls_in(statement)), None):
                is_widened = remedies.called_name(call) in _WIDENING
                return (is_widened and self._at_use()) or self._at(location, "a tensor", call)
        return self._at_use() or self._at(site_of(self.odd), "a tensor", node_that_made(self.odd))

    def blame_layer(self, models: list[ModelIndex], live_objects: LiveObjects) -> Finding:
        """For a layer that the cast did not reach, and that gets the results of those that it did."""
        found = ((model, r) for model in models for r in model.references_to(memory_of(self.odd)))
        model, reference = next(found, (self.model, None))
        if reference and not reference.registered:
            return self._blame_held(reference, model)
        layer = reference.owner if reference else None
        location = live_objects.modules.site_of(layer) or self.evidence["used_at"]
        calls = [
            c for c in calls_in(statement_at(location)) if remedies.called_name(c) == type(layer).__name__
        ]
        return self._at(location, f"a {type(layer).__name__}", calls[0] if calls else None)

    def _at_use(self) -> Finding | None:
        """For a tensor that is computed in float32 on purpose, and so should be cast as late as can be."""
        here = self.evidence["used_at"]
        remedy = converted_at_use(self.stack, self.odd, f"to({self._dtype_code(here)})")
        return replace(self._at(here, "a tensor", None), help=remedy) if remedy else None

    def _is_alike(self, tensor: Tensor) -> bool:
        return tensor.dtype == self.odd.dtype

    def _blame_held(self, reference: Reference, model: ModelIndex | None = None) -> Finding:
        if reference.registered:
            return self._at(
                site_of(reference.value),
                f"`{reference.path}`",
                node_that_made(reference.value),
                reference.path,
            )
        tail = f"keeps its dtype when {self.model.name} is cast to {self.wanted}"
        return finding_for(
            stray_around(model or self.model, reference), Severity.ERROR, tail, **self.evidence
        )

    def _at(
        self, location: Location | None, subject: str, node: ast.expr | None, path: str | None = None
    ) -> Finding:
        location = location or self.evidence["used_at"]
        statement, cast = statement_at(location), f"to({self._dtype_code(location)})"
        return finding_at(
            location,
            rule=Rule.STALE_DTYPE,
            severity=Severity.ERROR,
            message=f"{subject} is {self.odd.dtype}, but {self.model.name} was cast to {self.wanted}",
            path=path,
            help=remedies.edited(statement, node, remedies.then(node, cast))
            if statement and node
            else f"tensor.{cast}",
            **self.evidence,
        )

    def _dtype_code(self, location: Location | None) -> str:
        """Code for the model's dtype that is valid at `location`, and on the CPU too if it can be."""
        function, scope = function_at(location), location and scope_at(location, self.stack)
        if function and function.name != "__init__" and _has_weights(self.model, function):
            return "next(self.parameters()).dtype"
        variables = {**scope.globals, **scope.variables} if scope else {}
        names = [name for name, value in variables.items() if value is self.wanted]
        models = models_at(replace(scope, location=location)) if scope and location else ()
        weights = (
            f"next({code}.parameters()).dtype" for code, weight in models if weight.dtype == self.wanted
        )
        return names[0] if names else next(weights, str(self.wanted))


def _has_weights(model: ModelIndex, method: ast.AST) -> bool:
    """Whether the class with this method has parameters."""
    owners = {
        step for each in model.registered if each.slot is ReferenceKind.PARAMETER for step in each.lineage()
    }
    classes = (model.origins.source_of(step.value) for step in owners if isinstance(step.value, nn.Module))
    return any(method is node for each in classes for _, node in each.methods.values())


def _keeps_default_dtype(call: ast.Call) -> bool:
    """Whether it brings a tensor to the device, or widens one, with no regard to the model's dtype."""
    name, text = remedies.called_name(call), ast.unparse(call)
    is_factory = text.startswith("torch.") and any(each.arg == "device" for each in call.keywords)
    is_indices = name in ("arange", "randint", "randperm") and "float" not in text
    is_upload = name in UPLOADS and len(call.args) < 2
    return name in _WIDENING or ((is_factory or is_upload) and not is_indices)


def _not_autocast(operands: list[Tensor], stack: list[FrameType], evidence: dict[str, Any]) -> Finding | None:
    """No model was cast, so the 16 bits came from autocast, and this call is one that it leaves alone."""
    here = evidence["used_at"]
    frame, statement = user_frame(stack), statement_at(here)
    if frame is None or statement is None:
        return None
    first = operands[0].dtype
    remedy = f"tensor.to({first})"
    match failing_node(frame):
        case ast.Assign([ast.Subscript(target)], value) | ast.AugAssign(ast.Subscript(target), _, value):
            remedy = remedies.edited(
                statement, value, remedies.then(value, f"to({ast.unparse(target)}.dtype)")
            )
        case ast.Call(function, arguments) if arguments:
            scope = Scope.of(frame)
            odd = [
                each for each in arguments if is_a(t := scope.value(each), Tensor) and t.is_floating_point()
            ]
            node = next((each for each in odd if scope.value(each).dtype in SIXTEEN_BIT), arguments[-1])
            wide = next(
                each.dtype for each in operands if each.dtype not in SIXTEEN_BIT or each.dtype != first
            )
            receiver, _, method = ast.unparse(function).rpartition(".")
            dtype = f"{receiver}.dtype" if method.endswith("_") else str(wide)
            remedy = remedies.edited(statement, node, remedies.then(node, f"to({dtype})"))
    dtypes = " and ".join(dict.fromkeys(str(each.dtype) for each in operands))
    return finding_at(
        here,
        rule=Rule.STALE_DTYPE,
        severity=Severity.ERROR,
        message=f"this call needs one dtype, and gets {dtypes}",
        detail="Autocast gives 16-bit results, and converts operands only for some calls, inside its block.",
        help=remedy,
        **evidence,
    )
