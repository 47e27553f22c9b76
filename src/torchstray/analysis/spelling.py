"""How a line of the user's program can name a device or an object, so that help works when it is pasted."""

import ast
from collections.abc import Iterator
from dataclasses import replace
from types import FrameType
from typing import cast

import torch
from torch import Tensor, nn

from torchstray.analysis.scopes import Scope, is_a
from torchstray.analysis.source import Function, binding_of, enclosing, function_at, outer_binding
from torchstray.analysis.stack import is_installed
from torchstray.analysis.tracing import scope_at
from torchstray.report.finding import Location
from torchstray.state.reference import ReferenceKind
from torchstray.state.tags import device_of
from torchstray.state.walk import walk

_OWN_WEIGHTS = "next(self.parameters()).device"
_ONLY_OF_TENSORS = frozenset(dir(Tensor)).difference(dir(nn.Module), dir(dict), dir(list), dir(str))


def names_device(value: object, device: torch.device) -> bool:
    """Whether the value is this device, as a string or as a `torch.device`."""
    return type(value) in (str, type(device)) and str(value) in (str(device), str(device).removesuffix(":0"))


def device_code(device: torch.device, location: Location | None, stack: list[FrameType]) -> str:
    """An expression for `device` that is valid at `location`. At worst it is a literal."""
    frames = [frame for frame in stack if location and frame.f_code.co_filename == location.file]
    if location is None or is_installed(location.file):
        return "device"
    function, running = function_at(location), scope_at(location, stack)
    scope = running or Scope(location, {}, frames[0].f_globals if frames else {}, frozenset())
    in_model = function is not None and _is_model_method(function, scope)
    if running is None and function and in_model:
        return _guess(function) or _OWN_WEIGHTS
    weights = models_at(replace(scope, location=location)) if function else ()
    model = next((code for code, weight in weights if device_of(weight) == device), None)
    # A model may be moved again, so its own code had better not name a global.
    for code in _candidates(replace(scope, globals={}) if model == "self" else scope, location, function):
        value = scope.value(ast.parse(code, mode="eval").body)
        if names_device(value, device) and (function or _is_set_before(code.partition(".")[0], location)):
            return code
        if is_a(value, Tensor) and device_of(value) == device:
            return f"{code}.device"
    if model:
        return f"next({model}.parameters()).device"
    guess = _guess(function) if function and running is None and function.name != "__init__" else None
    return guess or f'"{str(device).removesuffix(":0")}"'


def models_at(scope: Scope) -> Iterator[tuple[str, Tensor]]:
    """Code for each model that the line can name, with its first parameter."""
    function, location = function_at(scope.location), scope.location
    arguments = _arguments(function)
    if function and function.name == "__init__":
        arguments = arguments[1:]
    held = getattr(scope.variables.get("self"), "__dict__", ()) if "self" in arguments else ()
    outer = (name for name in list(scope.globals) if function or _is_set_before(name, location))
    codes = (*arguments, *(f"self.{name}" for name in held), *(() if "self" in arguments else outer))
    for code in (code for code in codes if code.replace(".", "_").isidentifier()):
        if is_a(model := scope.value(ast.parse(code, mode="eval").body), nn.Module):
            weights = (each.value for each in walk(model) if each.slot is ReferenceKind.PARAMETER)
            if (weight := next(weights, None)) is not None:
                yield code, weight


def _is_model_method(function: Function, scope: Scope) -> bool:
    """Whether it is a method of a module, other than the constructor."""
    kind = next(
        (each for each in reversed(enclosing(scope.location)) if isinstance(each, ast.ClassDef)), None
    )
    if kind is None or "self" not in _arguments(function) or function.name == "__init__":
        return False
    known = scope.globals.get(kind.name)
    if is_a(known, type):
        return issubclass(cast(type, known), nn.Module)
    return any(getattr(each, "name", None) == "forward" for each in kind.body)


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
    """Going by the source alone: a `device` argument, or one that is used like a tensor."""
    arguments = _arguments(function)
    if "device" in arguments:
        return "device"
    reads = (node for node in ast.walk(function) if isinstance(node, ast.Attribute))
    like_tensors = {getattr(node.value, "id", None) for node in reads if node.attr in _ONLY_OF_TENSORS}
    for name in (name for name in arguments if name not in ("self", "cls", "ctx")):
        if function.name == "forward" or name in like_tensors:
            return f"{name}.device"
    return None
