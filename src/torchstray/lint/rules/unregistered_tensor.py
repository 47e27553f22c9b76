"""A constant in an attribute, container, helper object, closure, class attribute, default or global."""

from collections.abc import Iterator

from torchstray.lint.diagnostic import Diagnostic, quoted
from torchstray.lint.fixes.buffers import as_buffer, as_buffers_behind_property
from torchstray.lint.flow.trace import UseKind
from torchstray.lint.flow.values import Container
from torchstray.lint.rules.context import RuleContext, attempt, blame
from torchstray.lint.strays import StaticStray, StrayKind
from torchstray.report.finding import Severity
from torchstray.rules import Rule

_WHY = "A move carries only parameters, buffers and child modules."


def check(context: RuleContext) -> Iterator[Diagnostic]:
    for stray in context.of(StrayKind.CONSTANT):
        if stray.mover or stray.is_carried:
            continue
        harm = stray.harm()
        if harm.severity is Severity.NOTE and stray.slot.did(UseKind.MOVED):
            continue  # That is a repeated transfer.
        what = "is a tensor in" if stray.is_direct else "holds a tensor in" if stray.instance else "is"
        owner = stray.owner if stray.instance else "the model"
        yield blame(
            Rule.UNREGISTERED_TENSOR,
            stray,
            harm,
            f"`{stray.name}` {what} {stray.place}, so it stays behind when {owner} moves",
            detail=f"{_WHY} {_consequence(stray, harm.severity)}",
            help=_remedy(stray),
            fix=attempt(as_buffer if stray.is_direct else as_buffers_behind_property, stray),
        )


def _consequence(stray: StaticStray, severity: Severity) -> str:
    if severity is Severity.NOTE:
        return "No use of it that needs the model's device was found."
    if all(data.explicit_device for data in stray.tensors):
        return "It is put on a device when it is built, which works only until the next move."
    return "This tensor needs no gradient, so it is a constant, and a buffer is the place for it."


def _remedy(stray: StaticStray) -> str:
    name = stray.attribute
    if type(stray.store.value) is Container and stray.store.value.kind != "record":
        holder = "BufferDict" if stray.store.value.kind == "dict" else "BufferList"
        return f"self.{name} = torchstray.{holder}({quoted(stray.expression)})  # or one buffer for each"
    if stray.is_direct:
        return f'self.register_buffer("{name}", {quoted(stray.expression)}, persistent=False)'
    value = name if stray.instance is None else "..."
    return f'self.register_buffer("{name.lower()}", {value}, persistent=False)  # and read it from self'
