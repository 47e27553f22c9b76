"""Tells an exception that a shortcut may have caused from one that the real job would meet too."""

import linecache
import re
import traceback
from collections.abc import Sequence

from torchstray.analysis.stack import raised_at
from torchstray.devices.errors import NotSimulatedError
from torchstray.dry_run.journal import Failure
from torchstray.postmortem.messages import parse_error
from torchstray.report.finding import Location

_OF_COUNTS = (ArithmeticError, AssertionError, IndexError, StopIteration, UnboundLocalError)
_OF_SIZES = re.compile(
    r"size|shape|length|samples|empty|enough|too many|population|at least|out of (range|bounds)"
    r"|\bnan\b|infinit|StopIteration|only one class|number of|no data|negative|tried to step"
    r"|broadcast|zip\(\)|dimension|not found",
    re.IGNORECASE,
)
_OF_LAYERS = re.compile(r"cannot be multiplied|normalized_shape|to have \d+ channels|size mismatch for|dtype")
_OF_CHECKPOINTS = re.compile(r"ckpt|checkpoint|best|last|epoch|step|\.pth?\b|\.safetensors|\d\.\w+'")
_DELIBERATE = re.compile(r"(^|:\s*)(raise|assert)\b|\b(exit|quit)\(")
_NEAR = 15
"""A stand-in that was read at most so many lines above a failure may have caused it."""


def failure_of(error: BaseException, stand_in_reads: Sequence[Location]) -> Failure | None:
    """None for an ending that needs no judging: a clean exit, Ctrl-C, a device error, a limit of ours."""
    if isinstance(error, SystemExit):
        if not error.code:
            return None
    elif not isinstance(error, Exception) or isinstance(error, NotSimulatedError) or parse_error(error):
        return None
    location = raised_at(error)
    line = linecache.getline(location.file, location.line).strip() if location else ""
    is_deliberate = bool(_DELIBERATE.search(line))
    is_check = is_deliberate and location is not None and _is_conditional(location, line)
    is_suspect = is_check or (not is_deliberate and _depends_on_counts(error, line))
    is_far_reaching = is_check or isinstance(error, OSError)
    summary = "".join(traceback.format_exception_only(error)).strip().partition("\n")[0]
    stack = tuple(
        Location(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)
    )
    names_sizes = isinstance(error, ValueError | RuntimeError) and len(re.findall(r"\d+", summary)) > 1
    reads = [read for read in stand_in_reads if is_suspect and (is_far_reaching or _is_near(read, stack))]
    return Failure(
        summary, location, stack, names_sizes, is_suspect, reads[-1] if reads else None, is_deliberate
    )


def _depends_on_counts(error: BaseException, line: str) -> bool:
    message = str(error)
    match error:
        case _ if isinstance(error, _OF_COUNTS) or "NoneType" in message:
            return True
        case KeyError():  # A setting that is misspelt has no number in it.
            return bool(re.search(r"\d", message))
        case NameError() | AttributeError() if error.name:
            return _is_assigned_somewhere(error.name, error)
        case OSError():
            return "save" not in line and bool(_OF_CHECKPOINTS.search(message))
        case ValueError() | RuntimeError():
            return bool(_OF_SIZES.search(message)) and not _OF_LAYERS.search(message)
    return False


def _is_conditional(location: Location, line: str) -> bool:
    """Whether an `assert`, a `raise` or an `exit` checks a number. One that any run would reach does not."""
    above = linecache.getlines(location.file)[max(location.line - 4, 0) : location.line]
    tests = (
        [line] if line.startswith("assert") else [each for each in above if re.match(r"\s*(el)?if\b", each)]
    )
    return any(re.search(r"[<>]|[=!]=|nan|finite|close|len\(|\bnot\b|None|assert", test) for test in tests)


def _is_assigned_somewhere(name: str, error: BaseException) -> bool:
    """Then the assignment may be in an iteration that was skipped."""
    location = raised_at(error)
    assignment = re.compile(rf"\b{re.escape(name)}\b[\w, ]*(=[^=]| in )")
    return location is not None and any(map(assignment.search, linecache.getlines(location.file)))


def _is_near(read: Location, stack: Sequence[Location]) -> bool:
    return any(each.file == read.file and 0 <= each.line - read.line <= _NEAR for each in stack)
