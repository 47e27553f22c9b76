"""Which frames of the stack are the user's."""

import contextlib
import copy
import functools
import os
import pickle
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FrameType, TracebackType

Site = tuple[CodeType, int]
"""Code and an instruction's offset in it. Far cheaper to take than a line number, and most are never read."""
Stack = tuple[Site, ...]
"""Innermost first. Unlike frames, it keeps none of the program's variables alive."""


def _folder_of(package: str) -> str:
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"No module named {package!r}", name=package)
    return f"{Path(spec.origin).parent}{os.sep}"


_OURS = _folder_of("torchstray")
_TORCH = _folder_of("torch")
_STANDARD_GO_BETWEENS = frozenset(module.__file__ for module in (contextlib, copy, functools, pickle))


def is_ours(filename: str) -> bool:
    return filename.startswith(_OURS)


@cache
def is_internal(filename: str) -> bool:
    """Whether `filename` is torch's or torchstray's own code."""
    return filename.startswith((_OURS, _TORCH))


def caller_frame() -> FrameType | None:
    """The innermost frame that is not internal."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_internal(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def frame_beyond_ours() -> FrameType | None:
    """The innermost frame that is not torchstray's: the caller of what we stand in for."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_ours(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def caller_site() -> Site | None:
    """Where the innermost frame is that is neither internal nor a go-between such as `deepcopy`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if not _is_go_between(code.co_filename):
            return code, frame.f_lasti
        frame = frame.f_back
    return None


@cache
def _is_go_between(filename: str) -> bool:
    return is_internal(filename) or filename in _STANDARD_GO_BETWEENS


def current_stack() -> Stack:
    """Without torchstray's own frames."""
    sites = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not is_ours(frame.f_code.co_filename):
            sites.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return tuple(sites)


def line_of(site: Site) -> int:
    code, offset = site
    lines = (line for start, end, line in code.co_lines() if start <= offset < end)
    return next(lines, None) or code.co_firstlineno


def hide_our_frames(error: BaseException) -> None:
    """Take torchstray's frames out of the traceback. A bare `raise` afterwards does not put one back."""
    kept: list[TracebackType] = []
    entry = error.__traceback__
    while entry is not None:
        if not is_ours(entry.tb_frame.f_code.co_filename):
            kept.append(entry)
        entry = entry.tb_next
    for outer in reversed(kept):
        outer.tb_next = entry
        entry = outer
    error.__traceback__ = entry
