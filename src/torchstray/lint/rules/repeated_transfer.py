"""A constant that is moved at each use. It works, so this is only ever a note."""

from collections.abc import Iterator

from torchstray.lint.diagnostic import Diagnostic
from torchstray.lint.flow.trace import UseKind
from torchstray.lint.harm import HARMLESS
from torchstray.lint.rules.context import RuleContext, blame
from torchstray.lint.strays import StrayKind
from torchstray.report.finding import Severity
from torchstray.rules import Rule


def check(context: RuleContext) -> Iterator[Diagnostic]:
    for stray in context.of(StrayKind.CONSTANT):
        moves = stray.slot.did(UseKind.MOVED)
        if moves and not (stray.mover or stray.is_carried) and context.harm(stray).severity is Severity.NOTE:
            yield blame(
                Rule.REPEATED_TRANSFER,
                stray,
                HARMLESS.at(moves[0].site),
                f"`{stray.name}` is copied to the device on every call",
                detail="That gives the right result. A buffer would be copied once, when the model moves.",
            )
