"""Tells an exception that a shortcut may have caused from one that the real job would meet too."""

import linecache
import re
import traceback
from collections.abc import Sequence

from torch import Tensor

from torchstray.analysis.stack import raised_at, variables_of
from torchstray.devices.errors import NotSimulatedError
from torchstray.dry_run.journal import Failure
from torchstray.postmortem.messages import parse_error
from torchstray.report.finding import Location
from torchstray.state.values import has_real_values

_OF_COUNTS = (ArithmeticError, AssertionError, IndexError, StopIteration, UnboundLocalError)
_OF_SIZES = re.compile(
    r"size|shape|length|samples|empty|enough|too many|population|at least|out of (range|bounds)"
    r"|\bnan\b|infinit|StopIteration|only one class|number of|no data|negative|tried to step"
    r"|math domain|broadcast|zip\(\)|dimension|not found",
    re.IGNORECASE,
)
_OF_VALUES = re.compile(
    r"constraint|singular|definite|converge|probabilit|between 0 and 1|\b(nan|infs?)\b", re.I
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
    if location and _OF_VALUES.search(str(error)) and (stand_in_reads or _meets_stand_ins(error)):
        reads.append(location)
    is_range_check = line.startswith("assert") or "math domain" in summary
    checks_numbers = is_range_check and not re.search(r"len\(|size|shape|numel|None", line)
    read = reads[-1] if reads else None
    return Failure(summary, location, stack, names_sizes, is_suspect, read, is_deliberate, checks_numbers)


def _depends_on_counts(error: BaseException, line: str) -> bool:
    message = str(error)
    match error:
        case _ if isinstance(error, _OF_COUNTS) or "NoneType" in message:
            return True
        case KeyError(args=[str(key)]) if not re.search(r"\d", key):
            return _is_in_source(rf"""\[["']{re.escape(key)}["']\] *=[^=]""", error)
        case KeyError():
            return True
        case NameError(name=str(name)):
            return _is_in_source(rf"(?<![\w.]){name}\b[\w, ]*(=[^=]| in )", error)
        case AttributeError(name=str(name)):
            return _is_in_source(rf"\.{re.escape(name)} *=[^=]", error)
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


def _is_in_source(assignment: str, error: BaseException) -> bool:
    """If the file assigns what is missing, it may do so in an iteration that was skipped."""
    location = raised_at(error)
    return location is not None and any(
        re.search(assignment, each) for each in linecache.getlines(location.file)
    )


def _meets_stand_ins(error: BaseException) -> bool:
    values = (
        each for frame, _ in traceback.walk_tb(error.__traceback__) for each in variables_of(frame).values()
    )
    return any(issubclass(type(value), Tensor) and not has_real_values(value) for value in values)


def _is_near(read: Location, stack: Sequence[Location]) -> bool:
    return any(each.file == read.file and 0 <= each.line - read.line <= _NEAR for each in stack)
