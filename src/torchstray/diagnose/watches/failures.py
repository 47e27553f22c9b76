"""Explaining the errors that end a program on the device, and that are no mix of devices."""

import ast
import sys
from types import FrameType

from torchstray.analysis.scopes import failing_node
from torchstray.analysis.source import is_caught, is_probe, statement_at
from torchstray.analysis.stack import (
    frames,
    is_installed,
    is_loading_data,
    location_of,
    user_frame,
    user_location,
)
from torchstray.compat.frames import is_internal
from torchstray.devices.events import Failure, Observer
from torchstray.diagnose.dtypes import blame_dtype
from torchstray.diagnose.findings import FindingSet, finding_at, first_line, format_location
from torchstray.diagnose.keywords import loader_call, with_keyword_at
from torchstray.diagnose.watches.live_objects import LiveObjects
from torchstray.report.finding import Finding, Severity
from torchstray.report.text import describe
from torchstray.rules import Rule, remedies
from torchstray.rules.names import UPLOADS
from torchstray.state.tags import device_of, site_of

_NOTE = "torchstray: "


class FailureWatch(Observer):
    """Adds a finding for each error that it can explain, and a note to the error."""

    def __init__(self, live_objects: LiveObjects, finding_set: FindingSet) -> None:
        self._live_objects = live_objects
        self._finding_set = finding_set

    def on_failure(self, failure: Failure) -> None:
        error, stack = failure.error, list(frames())
        if any(str(note).startswith(_NOTE) for note in getattr(error, "__notes__", ())):
            return
        if _is_expected(error, stack):
            return
        if "in forked subprocess" in str(error):
            finding: Finding | None = _cuda_after_fork(error, stack)
        elif "CUDA error: initialization error" in str(error):
            finding = _read_after_fork(failure, stack)
        else:
            finding = blame_dtype(failure, stack, self._live_objects)
        if finding:
            self._finding_set.extend([finding])
            error.add_note(_NOTE + describe(finding))


def _is_expected(error: Exception, stack: list[FrameType]) -> bool:
    """Whether a library recovers from it, or the user's own line tries the call on purpose."""
    name = type(error).__name__
    for frame in (each for each in stack if not is_internal(each.f_code.co_filename)):
        if not is_installed(frame.f_code.co_filename):
            return is_probe(location_of(frame), name)
        # `multiprocessing` and `threading` catch every error, only to print it.
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in sys.stdlib_module_names and is_caught(location_of(frame), name):
            return True
    return False


def _cuda_after_fork(error: Exception, stack: list[FrameType]) -> Finding:
    here, in_loader = user_location(stack), is_loading_data(stack)
    if in_loader:
        frame = user_frame(stack)
        on_cpu = _without_device(statement_at(here), failing_node(frame) if frame else None)
        remedy = f"{on_cpu}  # and move each batch in the training loop" if on_cpu else None
        if remedy is None:
            return _in_worker(error, stack, "use CUDA")
    else:
        remedy = 'torch.multiprocessing.set_start_method("spawn")  # before the process is made'
    return finding_at(
        here,
        rule=Rule.CUDA_AFTER_FORK,
        severity=Severity.ERROR,
        message=f"{'a DataLoader worker (`num_workers` > 0)' if in_loader else 'a forked process'} uses CUDA",
        used_at=here,
        raises=first_line(error),
        help=remedy,
    )


def _read_after_fork(failure: Failure, stack: list[FrameType]) -> Finding:
    """For a tensor that the parent put on the device."""
    if not is_loading_data(stack):
        return _cuda_after_fork(failure.error, stack)
    sites = (site_of(each) for each in failure.operands if device_of(each).type != "cpu")
    return _in_worker(
        failure.error, stack, f"read a tensor that {format_location(next(sites, None))} put on the GPU"
    )


def _in_worker(error: Exception, stack: list[FrameType], deed: str) -> Finding:
    location, call = loader_call(stack, "num_workers")
    return finding_at(
        location or user_location(stack),
        rule=Rule.CUDA_AFTER_FORK,
        severity=Severity.ERROR,
        message=f"this loader's workers {deed}",
        used_at=user_location(stack),
        raises=first_line(error),
        help=with_keyword_at(location, call, "num_workers", "0"),
    )


def _without_device(statement: ast.stmt | None, node: ast.AST | None) -> str | None:
    """The statement, with its tensor left on the CPU."""
    match node:
        case ast.Call(ast.Attribute(receiver, name)) if statement and name in UPLOADS:
            return remedies.edited(statement, node, ast.unparse(receiver))
        case ast.Call(function, arguments, keywords) if statement and any(
            k.arg == "device" for k in keywords
        ):
            call = ast.Call(function, arguments, [each for each in keywords if each.arg != "device"])
            return remedies.edited(statement, node, ast.unparse(call))
    return None
