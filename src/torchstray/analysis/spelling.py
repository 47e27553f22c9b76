"""How a line of the user's program can name a device or an object, so that help works when it is pasted."""

import ast
from collections.abc import Iterator
from types import FrameType

import torch
from torch import Tensor

from torchstray.analysis.scopes import Scope, is_a
from torchstray.analysis.source import Function, binding_of, function_at, outer_binding
from torchstray.analysis.stack import is_installed
from torchstray.analysis.tracing import scope_at
from torchstray.report.finding import Location
from torchstray.state.tags import device_of


def names_device(value: object, device: torch.device) -> bool:
    """Whether the value is this device, as a string or as a `torch.device`."""
    return type(value) in (str, type(device)) and str(value) in (str(device), str(device).removesuffix(":0"))


def device_code(device: torch.device, location: Location | None, stack: list[FrameType]) -> str:
    """An expression for `device` that is valid at `location`. At worst it is a literal."""
    frames = [frame for frame in stack if location and frame.f_code.co_filename == location.file]
    if location is None or not frames or is_installed(location.file):
        return "device"
    function = function_at(location)
    running = scope_at(location, stack)
    scope = running or Scope(location, {}, frames[0].f_globals, frozenset())
    if running is None and function and "self" in _arguments(function) and function.name != "__init__":
        return _guess(function) or "device"
    for code in _candidates(scope, location, function):
        value = scope.value(ast.parse(code, mode="eval").body)
        if names_device(value, device) and (function or _is_set_before(code.partition(".")[0], location)):
            return code
        if is_a(value, Tensor) and device_of(value) == device:
            return f"{code}.device"
    guess = _guess(function) if function and function.name != "__init__" else None
    return guess or f'"{str(device).removesuffix(":0")}"'


def _candidates(scope: Scope, location: Location, function: Function | None) -> Iterator[str]:
    """What is set before the line. A module's code prefers its own tensors, which follow a move."""
    arguments = _arguments(function)
    before = Location(location.file, location.line - 1)
    local = [
        name for name in scope.variables if function and name not in arguments and binding_of(name, before)
    ]
    tensors = [name for name in (*arguments, *local) if is_a(scope.variables.get(name), Tensor)]
    if "self" in arguments:
        yield from tensors
    outer = [
        name
        for name in list(scope.globals)
        if name.isidentifier() and name not in scope.local_names and not name.startswith("_")
    ]
    for name in sorted((*arguments, *local, *outer), key=lambda name: "device" not in name.lower()):
        if not is_a(scope.value(ast.Name(name)), Tensor):
            yield from (name, f"{name}.device")
    yield from tensors


def _is_set_before(name: str, location: Location) -> bool:
    bound = outer_binding(name, location)
    return bound is None or bound.line < location.line


def _arguments(function: Function | None) -> list[str]:
    return [each.arg for each in (*function.args.args, *function.args.kwonlyargs)] if function else []


def _guess(function: Function) -> str | None:
    """Going by the source alone: a `device` argument, one used like a tensor, or the module's own."""
    arguments = _arguments(function)
    if "device" in arguments:
        return "device"
    dotted = {
        getattr(node.value, "id", None) for node in ast.walk(function) if isinstance(node, ast.Attribute)
    }
    for name in (name for name in arguments if name not in ("self", "cls", "ctx")):
        if function.name == "forward" or name in dotted:
            return f"{name}.device"
    return "next(self.parameters()).device" if "self" in arguments else None
