"""A constant in an attribute, container, helper object, closure, class attribute, default or global."""

from collections.abc import Iterator

from torchstray.lint.diagnostic import Diagnostic, quoted
from torchstray.lint.fixes.buffers import as_buffer, as_buffers_behind_property
from torchstray.lint.flow.trace import UseKind
from torchstray.lint.flow.values import Container
from torchstray.lint.holdings import StaticStray, StrayKind
from torchstray.lint.rules.survey import RuleContext, attempt, blame
from torchstray.report.finding import Severity
from torchstray.rules import Rule

_WHY = "A move carries only parameters, buffers and child modules."


def check(survey: RuleContext) -> Iterator[Diagnostic]:
    for holding in survey.of(StrayKind.CONSTANT):
        if holding.mover or holding.is_carried:
            continue
        harm = holding.harm()
        if harm.severity is Severity.NOTE and holding.slot.did(UseKind.MOVED):
            continue  # That is a repeated transfer.
        what = "is a tensor in" if holding.is_direct else "holds a tensor in" if holding.instance else "is"
        owner = holding.owner if holding.instance else "the model"
        yield blame(
            Rule.UNREGISTERED_TENSOR,
            holding,
            harm,
            f"`{holding.name}` {what} {holding.place}, so it stays behind when {owner} moves",
            detail=f"{_WHY} {_consequence(holding, harm.severity)}",
            help=_remedy(holding),
            fix=attempt(as_buffer if holding.is_direct else as_buffers_behind_property, holding),
        )


def _consequence(holding: StaticStray, severity: Severity) -> str:
    if severity is Severity.NOTE:
        return "No use of it that needs the model's device was found."
    if all(data.pinned for data in holding.tensors):
        return "It is put on a device when it is built, which works only until the next move."
    return "This tensor needs no gradient, so it is a constant, and a buffer is the place for it."


def _remedy(holding: StaticStray) -> str:
    name = holding.attribute
    if type(holding.store.value) is Container and holding.store.value.kind != "record":
        holder = "BufferDict" if holding.store.value.kind == "dict" else "BufferList"
        return f"self.{name} = torchstray.{holder}({quoted(holding.expression)})  # or one buffer for each"
    if holding.is_direct:
        return f'self.register_buffer("{name}", {quoted(holding.expression)}, persistent=False)'
    value = name if holding.instance is None else "..."
    return f'self.register_buffer("{name.lower()}", {value}, persistent=False)  # and read it from self'
