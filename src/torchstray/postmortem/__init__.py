"""Explaining a device error that has already been raised, by real hardware or by `meta`.

Nothing watched the program, so the mismatch is rebuilt from the traceback and blamed like a simulated one.
"""

from collections.abc import Iterator
from types import FrameType

import torch  # noqa: F401 - Before any module of ours is half loaded: see `diagnose.subprocesses`.
from torch import nn

from torchstray.analysis.model_index import ModelIndex
from torchstray.analysis.scopes import is_a, stack_of
from torchstray.analysis.stack import is_installed, user_location, variables_of
from torchstray.compat.conversion import APPLY
from torchstray.compat.storage import disable_torch_function
from torchstray.devices.events import Mismatch, Operand
from torchstray.diagnose.blame import explain
from torchstray.diagnose.blame.context import MismatchContext
from torchstray.diagnose.diagnosis import Diagnosis
from torchstray.diagnose.findings import FindingSet
from torchstray.diagnose.meta import left_on_meta
from torchstray.postmortem.failed_call import META, FailedCall
from torchstray.postmortem.inferred_events import creations_of, layers_built, note_dropped_moves
from torchstray.postmortem.messages import ErrorKind, ParsedError, parse_error
from torchstray.report.finding import Finding
from torchstray.report.text import describe

NOTE_PREFIX = "torchstray: "


def annotate(error: BaseException, diagnosis: Diagnosis | None = None) -> list[Finding]:
    """Add a note to each device error in `error` and its causes that has none, and give the findings.

    A `diagnosis` that watched the program knows its models and moves. This never raises.
    """
    findings = []
    for each in _chain(error):
        if any(str(note).startswith(NOTE_PREFIX) for note in getattr(each, "__notes__", ())):
            continue
        try:
            found = _examine(each, diagnosis or Diagnosis())
        except Exception as failure:  # The program's own error must reach the user, whatever its objects do.
            each.add_note(f"{NOTE_PREFIX}this error could not be explained, because of {failure!r}")
            continue
        if found:
            each.add_note(NOTE_PREFIX + "\n\n".join(map(describe, found)))
        findings += found
    return findings


def _chain(error: BaseException) -> Iterator[Exception]:
    """The errors that Python prints for `error`."""
    pending, seen = [error], set()
    while pending:
        each = pending.pop()
        if id(each) not in seen:
            seen.add(id(each))
            earlier = each.__cause__ if each.__suppress_context__ else each.__context__
            pending += [] if earlier is None else [earlier]
            pending += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
            if isinstance(each, Exception):
                yield each


def _examine(error: Exception, diagnosis: Diagnosis) -> list[Finding]:
    parsed = parse_error(error)
    if parsed is None or not (stack := stack_of(error)):
        return []
    with disable_torch_function():
        return list(FindingSet(_blame(error, parsed, stack, diagnosis)))


def _blame(
    error: Exception, parsed: ParsedError, stack: list[FrameType], diagnosis: Diagnosis
) -> list[Finding]:
    call = FailedCall(parsed, stack)
    if call.source == call.target:
        return []
    if call.source == META and any(frame.f_code.co_name == APPLY for frame in stack):
        return left_on_meta(ModelIndex(call.modules[0]), user_location(iter(stack)), error)
    note_dropped_moves(stack)
    operands = call.causes()
    if not operands and not parsed.is_certain:
        return []
    layers = list(layers_built(stack))
    misplaced = tuple(
        Operand(operand.tensor, call.source)
        for operand in operands
        if operand.tensor is not None and not layers
    )
    _count_models(stack, diagnosis)
    operation = "numpy" if parsed.kind is ErrorKind.NOT_ON_HOST else call.operation
    mismatch = Mismatch(error, operation, misplaced, misplaced, call.target)
    context = MismatchContext(mismatch, stack, diagnosis.live_objects, diagnosis.moves)
    context.source = call.source
    context.creations += [
        b for b in layers or creations_of(operands, bool(call.modules)) if b not in context.creations
    ]
    return explain(context)


def _count_models(stack: list[FrameType], diagnosis: Diagnosis) -> None:
    """The failing line may use a model's tensor without calling the model."""
    for frame in stack:
        if not is_installed(frame.f_code.co_filename):
            for value in (*variables_of(frame).values(), *frame.f_globals.values()):
                if is_a(value, nn.Module):
                    diagnosis.live_objects.modules.add(value, None)
