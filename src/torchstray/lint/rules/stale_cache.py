"""A value cached in `forward` or by a memoiser, or derived once from a parameter."""

import ast
import re
from collections.abc import Iterator

from torchstray.lint.diagnostic import Diagnostic
from torchstray.lint.fixes.buffers import as_buffer
from torchstray.lint.flow.trace import Slot, SlotScope, SlotWrite, UseKind
from torchstray.lint.flow.values import is_none
from torchstray.lint.harm import GUESSED, LIKELY, PROVED, Harm, harm_of
from torchstray.lint.rules.context import RuleContext, attempt, blame
from torchstray.lint.strays import StaticStray, StrayKind, later_stores
from torchstray.report.finding import Severity
from torchstray.rules import Rule, wording
from torchstray.rules.names import FORWARD_PASSES

_ASKS_THE_CACHE = re.compile(r"\bis None|\bnot in\b")
_KEEPS_A_CACHE = re.compile(r"^__|init(?!_(?:hidden|state))|^train$|load|setup|build|^$")


def check(context: RuleContext) -> Iterator[Diagnostic]:
    for stray in context.of(StrayKind.DERIVED, StrayKind.CACHE):
        if stray.is_carried or stray.mover:
            continue
        if stray.kind is StrayKind.DERIVED:
            yield from _derived(stray, context)
        elif stray.slot.scope is SlotScope.MEMO:
            yield from _memoised(stray, context)
        else:
            yield from _cached(stray, context)


def _derived(stray: StaticStray, context: RuleContext) -> Iterator[Diagnostic]:
    uses = [use for use in stray.slot.uses if use.value]
    refreshed = bool(later_stores(stray.slot))
    if uses and not (refreshed and context.harm(stray).severity is Severity.NOTE):
        yield blame(
            Rule.STALE_CACHE,
            stray,
            (GUESSED if refreshed else PROVED).at(uses[0].site),
            f"`{stray.name}` is computed once from a parameter, and follows neither training nor a move",
            detail=wording.DERIVED.format(source="a parameter"),
        )


def _memoised(stray: StaticStray, context: RuleContext) -> Iterator[Diagnostic]:
    harm = harm_of(stray.slot.uses)
    if harm.severity is not Severity.NOTE:
        yield blame(
            Rule.STALE_CACHE,
            stray,
            _harm_of_a_later_move(stray, context).at(harm.site),
            f"`{stray.name}` is memoised, so it returns its first tensor after a move",
            detail=wording.MEMOISED,
        )


def _harm_of_a_later_move(stray: StaticStray, context: RuleContext) -> Harm:
    """A cache does harm only if its module is moved between two calls."""
    owners = {stray.instance.cls if stray.instance else None, stray.store.owner}
    return LIKELY if owners & context.trace.moved_after_call else GUESSED


def _starts_a_sequence(store: SlotWrite, stray: StaticStray) -> bool:
    """Whether the caller decides when it is made anew, as in `if step == 0 or self.offsets is None`."""
    tests = [node.test for node, _ in store.branch if isinstance(node, ast.If)]
    for test in tests:
        if isinstance(test, ast.BoolOp) and {"self" in ast.unparse(part) for part in test.values} == {
            True,
            False,
        }:
            return True
    slots = stray.slot.instance.slots.values() if stray.slot.instance else ()
    changing = {slot.name.rpartition(".")[2] for slot in slots if _may_be_a_key(slot)} | {"training"}
    texts = [ast.unparse(test) for test in tests]
    asks = (_ASKS_THE_CACHE.search(text) or changing.intersection(re.findall(r"\w+", text)) for text in texts)
    return bool(tests) and not any(asks)


def _may_be_a_key(slot: Slot) -> bool:
    """Whether it changes after the move, and is not a counter of steps."""
    stores = later_stores(slot)
    return bool(stores) and not any(isinstance(store.statement, ast.AugAssign) for store in stores)


def _is_reset(store: SlotWrite, slot: Slot) -> bool:
    """Whether it clears the state of a sequence, or makes it anew in a method that is not its reader."""
    name = getattr(store.function, "name", "")
    if is_none(store.value):
        refills = any(each.function is store.function and not is_none(each.value) for each in slot.stores)
        return not (refills or isinstance(store.statement, ast.Delete) or _KEEPS_A_CACHE.search(name))
    readers = {use.entry for use in slot.uses}
    return not (store.before_move or store.branch or store.entry in FORWARD_PASSES) and bool(
        readers - {store.entry}
    )


def _is_conditional(store: SlotWrite) -> bool:
    return any(isinstance(node, ast.If | ast.Try) for node, _ in store.branch)


def _cached(stray: StaticStray, context: RuleContext) -> Iterator[Diagnostic]:
    # A cache is filled and read by one method. What another method reads later is a record of the last call.
    fillers = {store.entry for store in later_stores(stray.slot) if not _starts_a_sequence(store, stray)}
    if any(_is_reset(store, stray.slot) for store in stray.slot.stores):
        return  # It is the state of one sequence, which its caller starts anew.
    if not stray.is_direct and not any(map(_is_conditional, later_stores(stray.slot))):
        return  # A container that every call fills is that call's scratch space.
    if stray.instance and FORWARD_PASSES & stray.instance.cls.members.keys():
        fillers &= FORWARD_PASSES
    uses = [use for use in stray.slot.uses if use.entry in fillers and use.value and use.value.dims != 0]
    harm = harm_of([use for use in uses if use.kind is not UseKind.PASSED or use.entry in FORWARD_PASSES])
    if harm.severity is Severity.NOTE or all(data.dims == 0 for data in stray.tensors):
        return
    yield blame(
        Rule.STALE_CACHE,
        stray,
        _harm_of_a_later_move(stray, context).at(harm.site),
        f"`{stray.name}` is kept from one call to the next, and misses a move in between",
        fix=attempt(as_buffer, stray) if stray.is_direct else None,
    )
