"""A constant in an attribute, container, helper object, closure, class attribute, default or global."""

from collections.abc import Iterator

from torchstray.lint.diagnostic import Diagnostic, Fix
from torchstray.lint.fixes.buffers import as_buffer, as_buffers_behind_property
from torchstray.lint.fixes.class_constants import as_buffer_of_each_object
from torchstray.lint.flow.trace import SlotScope, UseKind
from torchstray.lint.rules.context import RuleContext, attempt, blame
from torchstray.lint.strays import StaticStray, StrayKind
from torchstray.report.finding import Severity
from torchstray.rules import Rule
from torchstray.rules.wording import CARRIES


def check(context: RuleContext) -> Iterator[Diagnostic]:
    for stray in context.of(StrayKind.CONSTANT):
        if stray.mover or stray.is_carried:
            continue
        harm = context.harm(stray)
        if harm.severity is Severity.NOTE and stray.slot.did(UseKind.MOVED):
            continue  # That is a repeated transfer.
        what = "is a tensor in" if stray.is_direct else "holds a tensor in" if stray.instance else "is"
        owner = stray.owner if stray.instance else "the model"
        yield blame(
            Rule.UNREGISTERED_TENSOR,
            stray,
            harm,
            f"`{stray.name}` {what} {stray.place}, so it stays behind when {owner} moves",
            detail=_detail(stray, harm.severity),
            fix=attempt(_fix, stray),
        )


def _detail(stray: StaticStray, severity: Severity) -> str | None:
    if severity is Severity.NOTE:
        return f"{CARRIES} No use of it that needs the model's device was found."
    if all(data.explicit_device for data in stray.tensors):
        return f"{CARRIES} It is put on a device when it is built, which works only until the next move."
    return None


def _fix(stray: StaticStray) -> Fix:
    if stray.slot.scope is SlotScope.CLASS:
        return as_buffer_of_each_object(stray)
    return as_buffer(stray) if stray.is_direct else as_buffers_behind_property(stray)
