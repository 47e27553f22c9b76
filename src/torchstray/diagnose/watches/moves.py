"""What each move of a model separates, replaces or trips over."""

import threading
import weakref
from dataclasses import dataclass, field

from torch import nn

from torchstray.analysis.history import Replacement, history_of
from torchstray.analysis.model_index import ModelIndex
from torchstray.analysis.provenance import ProvenanceTracker
from torchstray.analysis.stack import frames, user_location
from torchstray.compat.hooks import overrides_move
from torchstray.diagnose.dispatch import FirstCall, Watch
from torchstray.diagnose.findings import describe_change
from torchstray.diagnose.meta import left_on_meta
from torchstray.diagnose.splits import SharedPair, shared_pairs, split_finding
from torchstray.report.finding import Finding, Location
from torchstray.state.reference import ReferenceKind

_REVIEWED_CALLS = 3
_MOVE_METHODS = frozenset({"to", "cuda", "cpu", "half", "float", "double", "bfloat16", "to_empty", "_apply"})


@dataclass(frozen=True)
class Move:
    site: Location | None
    number: int
    """How many moves there have been, counting this one."""


@dataclass
class _Moved:
    model: weakref.ref[nn.Module]
    last: Move
    calls: int = 0
    splits: dict[SharedPair, tuple[Move, Finding | None]] = field(default_factory=dict)


class MoveWatch(Watch):
    """A split is judged again while its model lives: code may tie it anew, or its values may part."""

    def __init__(self, provenance_tracker: ProvenanceTracker) -> None:
        self.last: Move | None = None
        self.names_lines = True
        """False where the moves are our own, and no line of the user's asked for them."""
        self._provenance_tracker = provenance_tracker
        self._models: dict[int, _Moved] = {}
        self._final: list[Finding] = []
        self._first_call = FirstCall(self._review)
        self._next_return = FirstCall(self._review_after_call, on_return=True)
        self._thread = threading.local()

    def close(self) -> None:
        self._first_call.close()
        self._next_return.close()

    def last_of(self, model: object) -> Move | None:
        moved = self._models.get(id(model))
        return moved.last if moved else None

    def review(self) -> None:
        for moved in self._models.copy().values():
            if moved.splits and (model := moved.model()) is not None:
                self._review(model)

    def findings(self) -> list[Finding]:
        return [
            *self._final,
            *(finding for moved in self._models.copy().values() for finding in _verdicts(moved)),
        ]

    def before_move(self, model: nn.Module) -> None:
        self._thread.before = _before(ModelIndex(model))

    def after_move(self, model: nn.Module, error: Exception | None) -> None:
        pairs, parameters = vars(self._thread).pop("before", ([], {}))
        site = _move_site() if self.names_lines else None
        if isinstance(error, NotImplementedError):
            self._keep(left_on_meta(ModelIndex(model), site, error))
        if error is not None:
            return
        self._provenance_tracker.moves += 1
        self.last = move = Move(site, self._provenance_tracker.moves)
        key = id(model)
        if key not in self._models:
            self._models[key] = _Moved(weakref.ref(model, lambda _: self._retire(key)), move)
        moved, index = self._models[key], ModelIndex(model)
        moved.last = move
        for path, old in parameters.items():
            if (new := index.by_path.get(path)) and id(new.value) != old:
                history_of(new.value).replacement = Replacement(old, move.site, by_move=True)
        for pair in pairs:
            if pair.is_split(index):
                moved.splits[pair] = move, None
                if not (alias := index.by_path[pair.second]).registered:
                    history_of(alias.value).alias_of = pair.first
        if not overrides_move(model):  # An override is still running, and may mend what it split.
            self._judge(moved, index)
        if moved.splits:
            self._first_call.expect(model)
            self._next_return.expect(model)

    def _review(self, model: nn.Module) -> None:
        self._judge(self._models[id(model)], ModelIndex(model))

    def _review_after_call(self, model: nn.Module) -> None:
        """A model in a function's variable is gone by the end of the run, and its values with it."""
        moved = self._models[id(model)]
        self._review(model)
        moved.calls += 1
        if moved.splits and moved.calls < _REVIEWED_CALLS:
            self._next_return.expect(model)

    def _judge(self, moved: _Moved, index: ModelIndex) -> None:
        moved.splits = {
            pair: (move, split_finding(index, pair, describe_change("move", move.site), move.site))
            for pair, (move, _) in moved.splits.items()
            if pair.is_split(index)
        }

    def _retire(self, key: int) -> None:
        self._keep(_verdicts(self._models.pop(key)))

    def _keep(self, findings: list[Finding]) -> None:
        self._final += [finding for finding in findings if finding not in self._final]


def _move_site() -> Location | None:
    """The line that asked for the move, outside any override of it."""
    return user_location(frame for frame in frames() if frame.f_code.co_name not in _MOVE_METHODS)


def _before(index: ModelIndex) -> tuple[list[SharedPair], dict[str, int]]:
    """Paths and ids only: holding the old tensors would double the memory that a move needs."""
    parameters = {
        reference.path: id(reference.value)
        for reference in index.registered
        if reference.slot is ReferenceKind.PARAMETER
    }
    return shared_pairs(index), parameters


def _verdicts(moved: _Moved) -> list[Finding]:
    return [finding for _, finding in moved.splits.values() if finding is not None]
