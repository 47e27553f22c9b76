"""Blaming a tensor that a call of the model made on the wrong device."""

import ast
import copy
from collections.abc import Callable, Iterator

import torch
from torch import nn

from torchstray.analysis.history import Creation
from torchstray.analysis.model_index import ModelIndex
from torchstray.analysis.source import (
    Function,
    function_at,
    own_nodes,
    reads_attribute,
    statement_at,
)
from torchstray.analysis.stack import Phase
from torchstray.analysis.strays import subject_of
from torchstray.diagnose.blame.context import MismatchContext, history_for
from torchstray.diagnose.findings import as_code, format_location
from torchstray.diagnose.untrained import built_in_forward
from torchstray.report.finding import Finding, Location
from torchstray.rules import Rule
from torchstray.state.contents import ATOMS
from torchstray.state.holding import Reference, ReferenceKind


def blame_births(case: MismatchContext) -> Iterator[Finding]:
    computing = [birth for birth in case.births if birth.phase.is_computing]
    for birth in computing:
        in_layer = birth.phase is Phase.CONSTRUCTING_IN_FORWARD
        yield built_in_forward(birth.site, **case.evidence) if in_layer else made_by_a_call(case, birth)
    for memory in case.suspects():
        births = history_for(memory).births
        if births and all(birth in computing for birth in births):
            case.forget(memory)
    case.births = [birth for birth in case.births if birth not in computing]


def made_by_a_call(case: MismatchContext, birth: Creation) -> Finding:
    if stale := stale_device(case, birth.site):
        return stale
    if birth.operation == "cpu":
        return case.error(
            birth.site,
            rule=Rule.DEVICE_MISMATCH,
            message=f"a tensor is copied to {case.source}, and then meets tensors on {case.target}",
            help="tensor = tensor.to(x.device)  # bring it back, or leave it on the device",
        )
    if _is_memoised(birth.site):
        return case.error(
            birth.site,
            rule=Rule.STALE_CACHE,
            message=f"a memoised function still returns the tensor that it made on {case.source}",
            detail="Its cache does not know of devices, and no move reaches it.",
            help="def function(..., device):  # with the device among its arguments",
        )
    return case.error(
        birth.site,
        rule=Rule.DEFAULT_DEVICE_TENSOR,
        message=f"`{birth.operation}` makes a tensor on {case.source} while the model runs on {case.target}",
        detail="A new tensor goes to the default device unless it is told otherwise, wherever the model is.",
        help=_with_device(birth),
    )


def _is_memoised(site: Location | None) -> bool:
    function = function_at(site)
    return function is not None and any("cache" in ast.unparse(each) for each in function.decorator_list)


def _with_device(birth: Creation) -> str:
    """The call that made the tensor, with a device that its function can see."""
    statement, function = statement_at(birth.site), function_at(birth.site)
    device = _device_in(function) if function else "x.device"
    for node in own_nodes(statement) if statement else ():
        if isinstance(node, ast.Call) and getattr(node.func, "attr", None) == birth.operation:
            if birth.operation.startswith("from_") or birth.operation[0].isupper():
                return f"{ast.unparse(node)}.to({device})"
            call = copy.copy(node)
            call.keywords = [each for each in node.keywords if each.arg != "device"]
            call.keywords.append(ast.keyword("device", ast.Name(device)))
            return ast.unparse(call)
    if isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Call):
        return f"{ast.unparse(statement)}.to({device})"
    return f"tensor = tensor.to({device})"


def _device_in(function: Function) -> str:
    """That of the first argument that is used like a tensor, or else that of the module."""
    arguments = [each.arg for each in function.args.args]
    dotted = {
        getattr(node.value, "id", None) for node in ast.walk(function) if isinstance(node, ast.Attribute)
    }
    for name in (name for name in arguments if name not in ("self", "cls", "ctx")):
        if function.name == "forward" or name in dotted:
            return f"{name}.device"
    return "next(self.parameters()).device" if "self" in arguments else "x.device"


def stale_device(case: MismatchContext, site: Location | None) -> Finding | None:
    """A running module that remembers the old device, in a function that reads it."""
    for module, name, origin in _attributes_read(case, site, lambda value: _names_device(value, case.source)):
        return case.error(
            origin or site,
            rule=Rule.STALE_DEVICE,
            message=f"`{name}` of {type(module).__name__} still says {case.source}, not {case.target}",
            path=case.path_of(module, name),
            detail=f"A move does not update it, so the tensor at {format_location(site)} lands there.",
            help=f"@property\ndef {name}(self):\n    return next(self.parameters()).device",
        )
    return None


def blame_generator(case: MismatchContext) -> Finding:
    found = _attributes_read(case, case.used_at, lambda value: isinstance(value, torch.Generator))
    path, origin = next(((case.path_of(module, name), at) for module, name, at in found), (None, None))
    subject = f"the generator `{path}`" if path else "a generator"
    return case.error(
        origin,
        rule=Rule.DEVICE_MISMATCH,
        message=f"{subject} is for another device, and `{case.mismatch.operation}` draws on {case.target}",
        path=path,
        detail="A generator draws only on the device that it was made for, and no move changes that.",
        help="torch.Generator(device)  # or draw on the generator's device, and move the result",
    )


def blame_outsiders(case: MismatchContext) -> Iterator[Finding]:
    """A tensor in what a module refers to without owning it, such as a replay buffer or a trainer."""
    for module, name, origin in _attributes_read(case, case.used_at, lambda value: type(value) not in ATOMS):
        contents = ModelIndex(vars(module)[name])
        for memory in case.suspects():
            for holding in contents.holding(memory)[:1]:
                case.close(memory)
                inner = as_code(name, subject_of(holding).path)
                yield case.error(
                    origin,
                    rule=Rule.UNREGISTERED_TENSOR,
                    message=f"`{inner}` is on {case.source}, and no move carries it",
                    path=case.path_of(module, inner),
                    detail=f"`{name}` looks like a dataset or a trainer, so `repair` leaves it alone too.",
                    help=f"self.{inner}.to(x.device)  # where it is used",
                )


def _attributes_read(
    case: MismatchContext, site: Location | None, matches: Callable[[object], bool]
) -> Iterator[tuple[nn.Module, str, Location | None]]:
    """Those of the running modules that the function at `site` reads, each with the line that sets it."""
    function = function_at(site)
    for module in reversed(case.running_modules):
        for name, value in vars(module).items():
            if matches(value) and reads_attribute(function, name):
                inventory = ModelIndex(module)
                holding = Reference(value, inventory.modules[0], ReferenceKind.ATTRIBUTE, name, False)
                yield module, name, inventory.origins.of(holding).location


def _names_device(value: object, device: torch.device) -> bool:
    return type(value) in (str, type(device)) and str(value) in (str(device), str(device).removesuffix(":0"))
