"""A `torch.distributions` object or transform that holds tensors."""

from collections.abc import Iterator

from torchstray.lint.diagnostic import Diagnostic
from torchstray.lint.fixes.distributions import as_buffers_and_property
from torchstray.lint.flow.values import Grad
from torchstray.lint.harm import PROVED
from torchstray.lint.rules.context import RuleContext, attempt, blame
from torchstray.lint.strays import StrayKind
from torchstray.rules import Rule, wording


def check(context: RuleContext) -> Iterator[Diagnostic]:
    for stray in context.of(StrayKind.DISTRIBUTION):
        if stray.mover or stray.is_carried:
            continue
        harm, detail = context.harm(stray), Rule.UNREGISTERED_DISTRIBUTION.explanation
        if any(data.grad is Grad.DERIVED for data in stray.tensors) and stray.slot.readers:
            harm = PROVED.at(harm.site)
            detail += " " + wording.DERIVED.format(source="a parameter")
        yield blame(
            Rule.UNREGISTERED_DISTRIBUTION,
            stray,
            harm,
            f"the tensors inside `{stray.name}` stay behind when {stray.owner or 'the model'} moves",
            detail=detail,
            fix=attempt(as_buffers_and_property, stray, context.trace),
        )
