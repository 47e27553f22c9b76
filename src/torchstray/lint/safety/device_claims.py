"""When a new tensor can be made on another's device, and when the result of a move can be kept."""

import ast
import re
from dataclasses import dataclass

from torchstray.lint.codebase import Codebase, Span
from torchstray.lint.safety import torch_api as api
from torchstray.lint.safety.attributes import require_types, require_unwritten
from torchstray.lint.safety.calls import call_of, class_at, class_of_self, own_attributes
from torchstray.lint.safety.evidence import certain_reads
from torchstray.lint.safety.inference import types_of_member, types_of_variable
from torchstray.lint.safety.module_uses import accesses_to
from torchstray.lint.safety.tensor_uses import require_any_device
from torchstray.lint.safety.value_types import ANY_TENSOR, NONE, TENSOR
from torchstray.lint.safety.variables import (
    always_precedes,
    bindings_at,
    is_read,
    position,
    reads_of,
    scope_of,
)
from torchstray.lint.safety.verdict import Claim, NotShownError

FIRST_PARAMETER = "next(self.parameters())"
_FX_TRACERS = ("symbolic_trace", "create_feature_extractor", "prepare_fx", "prepare_qat_fx")
_HAS_WEIGHTS = re.compile(
    r"self\.\w+ = (?:torch\.)?nn\.(?:Linear|Conv\w+|Embedding|GRU\w*|LSTM\w*|Parameter)\("
)


@dataclass(frozen=True)
class CanTakeDevice(Claim):
    """`reference` is a tensor wherever the call runs, and nothing needs the call's result on the CPU."""

    call: Span
    reference: str

    def prove(self, code: Codebase) -> None:
        call = code.node_at(self.call, ast.Call)
        if not has_device(code, self.reference, call):
            raise code.doubt(
                call, f"would take its device from `{self.reference}`, which is not shown to be a tensor"
            )
        require_any_device(code, call, made_here=True)
        for tracer in _FX_TRACERS:
            for path in code.search(tracer):
                raise NotShownError(
                    f"{code.name_of(path)} traces with torch.fx, where `.device` is no device"
                )
        owner = next((each for each in code.ancestors(call) if isinstance(each, ast.ClassDef)), None)
        if owner and self.reference == FIRST_PARAMETER:
            accesses_to(
                code, class_at(code, owner)
            )  # A scripted module, or a replica, has no `parameters()`.


def has_device(code: Codebase, reference: str, at: ast.AST) -> bool:
    """Whether `reference`, which is a variable, `self.name` or `FIRST_PARAMETER`, has a `.device` at `at`."""
    if reference.isidentifier():
        bindings = bindings_at(code, reference, at)
        if not any(position(each) < position(at) and always_precedes(code, each, at) for each in bindings):
            return False
        # A forward pass's input with a shape and no other fields is a tensor, or an array with a device.
        is_input = getattr(scope_of(code, at), "name", "") == "forward" and isinstance(bindings[-1], ast.arg)
        uses = [code.parent(read) for read in certain_reads(code, reference, at)]
        fields = {use.attr for use in uses if isinstance(use, ast.Attribute) and not call_of(code, use)}
        is_record = not fields <= api.ENDS_ON_ANY_DEVICE | api.TENSOR_PROPERTIES
        signs = {"device", "shape"} if is_input and not is_record else {"device"}
        if signs & {getattr(use, "attr", "") for use in uses}:
            return True
        return types_of_variable(code, reference, at) <= ANY_TENSOR
    owner = next((each for each in code.ancestors(at) if isinstance(each, ast.ClassDef)), None)
    if owner is None:
        return False
    cls = class_at(code, owner)
    if reference != FIRST_PARAMETER:
        return types_of_member(code, cls, reference.removeprefix("self.")) <= ANY_TENSOR
    body = getattr(cls.members["__init__"].node, "body", ()) if "__init__" in cls.members else ()
    return any(_HAS_WEIGHTS.match(ast.unparse(each)) for each in body if isinstance(each, ast.Assign))


@dataclass(frozen=True)
class CanKeepMove(Claim):
    """The call only moves a tensor to where the model is, and all that follows works with the moved copy."""

    call: Span

    def prove(self, code: Codebase) -> None:
        call = code.node_at(self.call, ast.Call)
        if not isinstance(call.func, ast.Attribute) or not (
            call.func.attr == "cuda" or (call.func.attr == "to" and api.only_moves(call))
        ):
            raise code.doubt(call, "may cast the tensor, or take it off the model's device")
        if not _goes_to_the_model(code, call):
            raise code.doubt(call, "is not shown to move the tensor to where the model is")
        for read in self._later_reads(code, call.func.value):
            require_unwritten(code, read)
            require_any_device(code, read)

    @staticmethod
    def _later_reads(code: Codebase, receiver: ast.expr) -> list[ast.expr]:
        match receiver:
            case ast.Name(name):
                if code.search("def to") or code.search("def cuda"):  # Such a method may return nothing.
                    require_types(code, receiver, ANY_TENSOR)
                bindings, reads = set(bindings_at(code, name, receiver)), reads_of(code, name, receiver)
                return [
                    read
                    for read in reads
                    if position(read) > position(receiver)
                    and not bindings.isdisjoint(bindings_at(code, name, read))
                ]
            case ast.Attribute(owner, name) if cls := class_of_self(code, owner):
                require_types(code, receiver, TENSOR | NONE, "a tensor that can be assigned")
                return [node for node in own_attributes(code, cls, name) if is_read(node)]
        raise code.doubt(receiver, "belongs to an object whose other users are not followed")


def _goes_to_the_model(code: Codebase, call: ast.Call) -> bool:
    """It goes to another tensor's device, or the code beside it calls something that the project moves."""
    target = "".join(ast.unparse(each) for each in (*call.args, *call.keywords))
    if re.match(r"(?:device=)?(?:torch\.device\()?'cpu'", target):
        return False
    if re.match(r"(?:device=)?(?!args\.|cfg\.|config\.|opt\.)\w[\w.]*\.device", target):
        return True
    calls = (node.func for node in ast.walk(scope_of(code, call)) if isinstance(node, ast.Call))
    names = {node.id for node in calls if isinstance(node, ast.Name)}
    return any(code.search(name, rf"\b{name}(?: = .*)?\.(?:to|cuda)\(") for name in names)
