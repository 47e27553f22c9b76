"""The edits that may remove a finding, best first. Each is only a proposal, until a run proves it."""

import os
import re
from collections.abc import Iterator

from torchstray.diagnose.containment import contained
from torchstray.fixing.code import Statement
from torchstray.fixing.edits import at_origin, at_use, order, pasting, strays
from torchstray.fixing.edits.candidate import Candidate
from torchstray.fixing.edits.fault import Fault
from torchstray.fixing.facts import ValueKind
from torchstray.lint.safety.verdict import Safe, Unsafe
from torchstray.rules import Rule

_NEVER_TRAINED = (Rule.UNREGISTERED_MODULE, Rule.UNREGISTERED_PARAMETER, Rule.DEMOTED_PARAMETER)
_STRAYS = (*_NEVER_TRAINED, Rule.UNREGISTERED_TENSOR, Rule.STALE_CACHE, Rule.BYPASSED_TO)
_NEED_A_DECISION = (Rule.OUT_OF_MEMORY, Rule.UNTRAINED_PARAMETER, Rule.CUDA_AFTER_FORK, Rule.REPLICA_WRITE)
_WANTS_HOST = re.compile(r"numpy|CPU int64|must be a (torch\.ByteTensor|CPU tensor)|\bpin")


def statements_to_watch(fault: Fault) -> Iterator[Statement]:
    """Those about which the edits need facts from a run."""
    yield from filter(None, [fault.use])
    for origin in filter(None, (fault.blamed, *fault.sources)):
        yield from (origin, *at_origin.places_to_move(origin))
    yield from (*fault.mentions, *strays.constructor_stores(fault))
    for move, _ in order.late_moves(fault):
        yield from map(move.sibling, move.block[: move.block.index(move.node) + 1])


def candidates_for(fault: Fault) -> list[Candidate]:
    if fault.finding.rule in _NEED_A_DECISION:
        return []
    found: list[Candidate] = []
    for propose in (_from_the_linter, _from_the_run, pasting.paste_help):
        with contained("proposing an edit"):
            found.extend(propose(fault))
    distinct: dict[object, Candidate] = {}
    for each in found:
        key = each.path, each.fix.edits
        if key not in distinct or isinstance(each.safety, Safe):
            distinct[key] = each
    return list(distinct.values())


def _from_the_linter(fault: Fault) -> Iterator[Candidate]:
    finding = fault.finding
    for each in fault.code.diagnostics(fault.blamed.file) if fault.blamed else ():
        static, path = each.finding, os.path.realpath(str(finding.file))
        is_same_line = (static.line, static.cell) == (finding.line, finding.cell)
        is_same_name = fault.name is not None and str(static.path).endswith(f".{fault.name}")
        is_same = is_same_line or (is_same_name and static.rule is finding.rule)
        if each.fix and static.file == path and is_same and isinstance(each.fix.safety, Safe | Unsafe):
            yield Candidate(path, each.fix, each.fix.safety)


def _from_the_run(fault: Fault) -> Iterator[Candidate]:
    rule, raises = fault.finding.rule, fault.finding.raises or ""
    if "contiguous" in raises:
        yield from at_use.make_contiguous(fault)
    elif rule is Rule.STALE_DTYPE:
        yield from at_use.cast_value(fault)
    elif "for generator" in raises:
        yield from at_use.draw_beside_generator(fault)
    elif _WANTS_HOST.search(raises):
        yield from at_origin.keep_result_of_move(fault)
        yield from at_use.copy_to_host(fault)
    elif fault.device is not None:
        yield from _placements(fault)


def _placements(fault: Fault) -> Iterator[Candidate]:
    rule = fault.finding.rule
    if rule in _STRAYS:
        yield from strays.register(fault)
    yield from at_origin.keep_result_of_move(fault)
    yield from order.keep_leaf(fault)
    yield from order.move_earlier(fault)
    yield from order.reload_optimizer(fault)
    yield from order.move_back(fault)
    if rule is Rule.STALE_DEVICE:
        yield from at_origin.make_on_device(fault, fault.mentions)
    if rule in _NEVER_TRAINED:  # A move would only hide that.
        return
    for origin in fault.origins:
        if rule is Rule.DEVICE_MISMATCH or not _is_in_a_constructor(origin):
            yield from at_origin.make_on_device(fault, [origin])
            yield from at_origin.move_value(fault, origin)
            yield from at_origin.move_variables(fault, origin)
    if fault.finding.raises:
        yield from at_use.move_operands(fault)
        yield from at_use.update_on_host(fault)


def _is_in_a_constructor(statement: Statement) -> bool:
    """Of a module, whose tensors should follow its moves, and so must not be put on one device."""
    if getattr(statement.function, "name", None) != "__init__":
        return False
    return any(fact.kind is ValueKind.MODULE for fact in statement.variables.get("self", ()))
