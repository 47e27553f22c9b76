"""A second reference to a buffer, or to a parameter's memory, which a move leaves pointing at the old one."""

from collections.abc import Iterator

from torchstray.lint.diagnostic import Diagnostic
from torchstray.lint.fixes.aliases import keep_names, read_through
from torchstray.lint.flow.trace import UseKind
from torchstray.lint.flow.values import MemberKind
from torchstray.lint.harm import GUESSED, LIKELY, PROVED
from torchstray.lint.rules.context import RuleContext, attempt, blame
from torchstray.lint.strays import StaticStray, StrayKind
from torchstray.report.finding import Severity
from torchstray.rules import Rule


def check(context: RuleContext) -> Iterator[Diagnostic]:
    for stray in context.of(StrayKind.ALIAS):
        if stray.mover or stray.is_carried:
            continue
        harm, storage = context.harm(stray), stray.tensors[0].storage
        what = "a buffer" if storage and storage.role is MemberKind.BUFFER else "a parameter's memory"
        writes = stray.slot.did(UseKind.WRITTEN)
        if writes and harm.severity is not Severity.ERROR:
            harm = PROVED.at(writes[0].site)
        elif harm.rank < LIKELY.rank and stray.slot.readers and _may_change(stray):
            harm = GUESSED if _is_element_of_a_constant(stray) else LIKELY
            harm = harm.at(next((use.site for use in stray.slot.uses), None))
        if stray.slot.instance is not stray.instance:
            harm = harm.at_most(LIKELY)  # A helper object may look its tensors up again.
        if all(data.explicit_device for data in stray.tensors):
            harm = harm.at_most(GUESSED)  # A move to where it already is replaces nothing.
        yield blame(
            Rule.STALE_ALIAS,
            stray,
            harm,
            f"`{stray.name}` refers to {what}, and keeps the old tensor when {stray.owner} moves",
            fix=attempt(read_through if stray.is_direct else keep_names, stray),
        )


def _is_element_of_a_constant(stray: StaticStray) -> bool:
    """Whether it is 0-dim, so that it may meet any device, and only a checkpoint could change its buffer."""
    for data in stray.tensors:
        storage = data.storage
        if not (data.dims == 0 and data.view and storage and storage.role is MemberKind.BUFFER):
            return False
        if storage.written or storage.store is None:
            return False
    return True


def _may_change(stray: StaticStray) -> bool:
    """Whether the original can come to differ from the alias: it trains, is loaded, or is written."""
    storage = stray.tensors[0].storage
    if not stray.is_direct and stray.slot.did(UseKind.MOVED):
        return False  # A container of settings, in which the code takes care of each.
    return storage is not None and (storage.store is None or storage.store.persistent)
