"""What the call stack says: whose code is running, and on behalf of which modules."""

import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from pathlib import Path
from traceback import walk_tb
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import nn

from torchstray.compat.frames import is_internal, is_ours
from torchstray.compat.modules import CALL_CODE
from torchstray.library_folders import is_in_library_folder
from torchstray.report.finding import Location
from torchstray.state.contents import ATOMS

T = TypeVar("T")

_STANDARD_LIBRARY = Path(inspect.__file__).parent
_DATA_LOADING = str(Path(torch.utils.data.__file__).parent)


class Phase(Enum):
    """What the program is doing at some moment."""

    OUTSIDE = auto()
    CONSTRUCTING = auto()
    METHOD = auto()
    """In a method of a module, such as `sample`, and not in a call of one."""
    FORWARD = auto()
    CONSTRUCTING_IN_FORWARD = auto()

    @property
    def is_computing(self) -> bool:
        return self not in (Phase.OUTSIDE, Phase.CONSTRUCTING)


@functools.cache
def is_installed(file: str) -> bool:
    """Whether the file belongs to a library, which the user cannot be asked to edit."""
    return (
        is_internal(file)
        or file.startswith("<frozen")
        or is_in_library_folder(file)
        or Path(file).is_relative_to(_STANDARD_LIBRARY)
    )


def frames(start: FrameType | None = None) -> Iterator[FrameType]:
    """The stack, innermost first. Our frames are left out: a list that holds its own frame leaks."""
    frame: FrameType | None = start or sys._getframe(1)
    while frame is not None:
        if not is_ours(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def location_of(frame: FrameType) -> Location:
    return Location(frame.f_code.co_filename, frame.f_lineno or frame.f_code.co_firstlineno)


def user_location(stack: Iterable[FrameType] | None = None) -> Location | None:
    """The innermost line of the user's own code, or failing that of a library other than torch."""
    return _users(map(location_of, frames() if stack is None else stack))


def user_frame(stack: list[FrameType]) -> FrameType | None:
    """The frame that is at `user_location`."""
    here = user_location(stack)
    return next((frame for frame in stack if location_of(frame) == here), None)


def raised_at(error: BaseException) -> Location | None:
    """The user's innermost line in the traceback. The frames may have run on since, as in a `finally`."""
    lines = [Location(frame.f_code.co_filename, line) for frame, line in walk_tb(error.__traceback__)]
    return _users(reversed(lines))


def _users(locations: Iterable[Location]) -> Location | None:
    fallback = None
    for location in locations:
        if not is_installed(location.file):
            return location
        if fallback is None and not is_internal(location.file):
            fallback = location
    return fallback


def variables_of(frame: FrameType) -> dict[str, Any]:
    """The frame's local variables, or its globals at the top level of a file."""
    namespace = frame.f_locals
    variables = dict(namespace)
    code = frame.f_code
    if type(namespace) is dict and code.co_flags & inspect.CO_OPTIMIZED and frame.f_trace is None:
        # Before Python 3.13 the frame keeps this snapshot, and with it tensors that the program drops.
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            if type(namespace.get(name)) not in ATOMS:
                del namespace[name]
    return variables


def receiver_of(frame: FrameType) -> object:
    """The first argument, which is `self` in a method."""
    code = frame.f_code
    return variables_of(frame).get(code.co_varnames[0]) if code.co_argcount else None


def receivers(stack: list[FrameType], kind: type[T]) -> list[T]:
    """The distinct objects of `kind` whose methods are running, outermost first."""
    found: list[Any] = [receiver_of(frame) for frame in reversed(stack)]
    return list({id(value): value for value in found if issubclass(type(value), kind)}.values())


def is_loading_data(stack: Iterable[FrameType]) -> bool:
    """Whether a DataLoader is fetching a batch."""
    return any(frame.f_code.co_filename.startswith(_DATA_LOADING) for frame in stack)


def current_phase() -> Phase:
    """What the program is doing now. It reads code objects alone, since it runs for each new tensor."""
    constructing = in_method = False
    for frame in frames():
        code = frame.f_code
        if code is CALL_CODE or (code.co_name == "forward" and _is_module_method(frame)):
            return Phase.CONSTRUCTING_IN_FORWARD if constructing else Phase.FORWARD
        if code.co_filename.startswith(_DATA_LOADING):
            return Phase.OUTSIDE
        if code.co_name == "__init__":
            constructing = constructing or _is_module_method(frame)
        elif not in_method and not is_internal(code.co_filename):
            in_method = _is_module_method(frame)
    return Phase.CONSTRUCTING if constructing else Phase.METHOD if in_method else Phase.OUTSIDE


def _is_module_method(frame: FrameType) -> bool:
    holder, dot, rest = frame.f_code.co_qualname.partition(".")
    if not dot:
        return False
    if rest.startswith("<locals>"):  # A class inside a function cannot be looked up by name.
        return issubclass(type(receiver_of(frame)), nn.Module)
    kind = frame.f_globals.get(holder)
    return issubclass(type(kind), type) and issubclass(kind, nn.Module)  # type: ignore[arg-type]
