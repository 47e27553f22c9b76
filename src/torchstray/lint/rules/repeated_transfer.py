"""A constant that is moved at each use. It works, so this is only ever a note."""

from collections.abc import Iterator

from torchstray.lint.diagnostic import Diagnostic, quoted
from torchstray.lint.flow.trace import UseKind
from torchstray.lint.holdings import Harm, StrayKind
from torchstray.lint.rules.survey import RuleContext, blame
from torchstray.report.finding import Severity
from torchstray.rules import Rule


def check(survey: RuleContext) -> Iterator[Diagnostic]:
    for holding in survey.of(StrayKind.CONSTANT):
        moves = holding.slot.did(UseKind.MOVED)
        if moves and not (holding.mover or holding.is_carried) and holding.harm().severity is Severity.NOTE:
            name = holding.attribute.lower()
            yield blame(
                Rule.REPEATED_TRANSFER,
                holding,
                Harm(Severity.NOTE, moves[0].site),
                f"`{holding.name}` is copied to the device on every call",
                detail="That gives the right result. A buffer would be copied once, when the model moves.",
                help=f'self.register_buffer("{name}", {quoted(holding.expression)}, persistent=False)',
            )
