"""Aliases and ties: two names for the same data, which a move can separate."""

from dataclasses import dataclass, replace

from torch import Tensor

from torchstray.analysis.classes import source_of
from torchstray.analysis.model_index import ModelIndex
from torchstray.analysis.origins import Origin
from torchstray.analysis.sharing import View, are_alike, equal_values, overlap
from torchstray.analysis.source import assignments_to, is_read_after_construction, reads_attribute
from torchstray.analysis.strays import Stray, stray_around
from torchstray.compat.storage import disable_torch_function
from torchstray.diagnose.findings import as_code, finding_at, finding_for
from torchstray.report.finding import Finding, Location, Severity
from torchstray.rules import Rule, remedies, wording
from torchstray.state.reference import REGISTERED_SLOTS, Reference, ReferenceKind


@dataclass(frozen=True)
class SharedPair:
    """Two paths to the same data. The first is registered."""

    first: str
    second: str
    is_view: bool = False
    """Whether one is a slice or a transpose of the other."""
    view: View | None = None
    """Where the second lies in the first, if it does."""

    @classmethod
    def between(cls, first: Reference, second: Reference) -> "SharedPair":
        if are_alike(first.value, second.value):
            return cls(first.path, second.path)
        view = View.of(second.value, first.value)
        if view is None and second.registered and (reverse := View.of(first.value, second.value)):
            return cls(second.path, first.path, True, reverse)
        return cls(first.path, second.path, True, view)

    def values_differ(self, first: Tensor, second: Tensor) -> bool:
        expected = self.view.taken_from(first) if self.view else None if self.is_view else first
        return expected is not None and equal_values(expected, second) is False

    def ends(self, model: ModelIndex) -> tuple[Reference, Reference] | None:
        first, second = model.by_path.get(self.first), model.by_path.get(self.second)
        return (first, second) if first and second else None

    def is_split(self, model: ModelIndex) -> bool:
        ends = self.ends(model)
        return ends is not None and not overlap(ends[0].value, ends[1].value)


def shared_pairs(model: ModelIndex) -> list[SharedPair]:
    pairs = list(model.ties())
    for reference in model.tensors:
        # The weights of an unregistered layer are the optimizer watch's business.
        if reference.slot not in REGISTERED_SLOTS and (
            aliased_path := model.registered_alias_of(reference.value)
        ):
            pairs.append((aliased_path, reference))
    return [SharedPair.between(first, second) for first, second in pairs]


def split_finding(
    model: ModelIndex, pair: SharedPair, move: str, moved_at: Location | None = None
) -> Finding | None:
    """The finding for a pair that `move` separates, which is words such as "the move at a.py:27"."""
    ends = pair.ends(model)
    if ends is None:
        return None
    first, second = ends
    with disable_torch_function():
        trains = first.value.requires_grad, second.value.requires_grad
    differ = pair.values_differ(first.value, second.value)
    outcome = ", and their values now differ" * differ
    if second.registered:
        tie = _split_tie(model, first, second, f"{move}{outcome}", differ or any(trains), moved_at)
        return tie and replace(tie, help=_tied_again(pair, first, second))
    stray = replace(stray_around(model, second), aliased_path=pair.first)
    if stray.origin.is_cache:
        return None  # A stored input or output, which the next call replaces.
    harmful = differ or all(trains)
    if not harmful and (stray.origin.in_library):
        return None
    if stray.subject is second:
        stray = replace(stray, rule=Rule.STALE_ALIAS)
    message_tail = f"is split from `{pair.first}` by {move}{outcome}"
    if _is_never_used(stray, moved_at):
        return finding_for(stray, Severity.NOTE, f"{message_tail}; only the constructor uses it")
    return finding_for(stray, Severity.ERROR if harmful else Severity.WARNING, message_tail)


def _is_never_used(stray: Stray, moved_at: Location | None) -> bool:
    """Whether only the constructor reads it, like the tensor that a Parameter was made from."""
    name, origin = str(stray.subject.attribute.key), stray.origin
    if not (origin.is_own and origin.store and origin.store.chain == (name,)):
        return False
    definitions = [location for location, _ in source_of(type(stray.subject.owner)).methods.values()]
    files = {location.file for location in (*definitions, moved_at) if location}
    return not any(is_read_after_construction(name, file) for file in files)


def _split_tie(
    model: ModelIndex,
    first: Reference,
    second: Reference,
    cause: str,
    harmful: bool,
    moved_at: Location | None,
) -> Finding | None:
    origin = _tie_origin(model, first, second, moved_at)
    if origin.in_library and not harmful:
        return None
    trains = ReferenceKind.PARAMETER in (first.slot, second.slot)
    return finding_at(
        origin.location or moved_at,
        rule=Rule.SPLIT_TIE,
        severity=Severity.ERROR if harmful else Severity.NOTE,
        message=f"`{second.path}` is split from `{first.path}` by {cause}",
        path=second.path,
        detail=Rule.SPLIT_TIE.explanation if trains else wording.SPLIT_BUFFERS,
    )


def _tied_again(pair: SharedPair, first: Reference, second: Reference) -> str:
    source, follower = (
        (second, first) if second.slot is ReferenceKind.PARAMETER is not first.slot else (first, second)
    )
    source_code, follower_code = as_code("model", source.path), as_code("model", follower.path)
    if pair.is_view:
        return remedies.view_at_use(follower.path, source_code)
    data = "" if source.slot is follower.slot else ".data"
    return remedies.tie_again(follower_code, source_code + data)


def _tie_origin(model: ModelIndex, first: Reference, second: Reference, moved_at: Location | None) -> Origin:
    """The statement that sets one end and mentions the other, in a class or beside the move."""
    for end, other in ((second, first), (first, second)):
        names = [str(step.key) for step in other.lineage() if step.parent is not None]
        for holder, stores in model.origins.stores_above(end):
            name = next((str(step.key) for step in other.lineage() if step.parent is holder), names[-1])
            if store := next((store for store in stores if reads_attribute(store.value, name)), None):
                return Origin(store.location)
        if moved_at and (tied_at := assignments_to(end.path, moved_at.file)):
            return Origin(tied_at[-1])
    return model.origins.of(second, second.value)
