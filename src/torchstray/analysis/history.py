"""Where a tensor came from. The record hangs on its storage, so it lives exactly as long as the data."""

import weakref
from dataclasses import dataclass
from enum import Enum, auto

from torch import Tensor, UntypedStorage, nn

from torchstray.analysis.stack import Phase
from torchstray.compat.backing import storage_dict
from torchstray.compat.storage import storage_of
from torchstray.report.finding import Finding, Location

_RECORD = "_torchstray_history"


class Values(Enum):
    LOADED = auto()
    """Read from somewhere, trained, or of unknown origin."""
    INITIAL = auto()
    COPIED = auto()
    """A copy of initial values, as in an EMA model or a stack of cloned layers."""


@dataclass(frozen=True, slots=True)
class Creation:
    """A call that made a tensor from nothing, or brought one to the CPU."""

    site: Location | None
    operation: str
    phase: Phase
    moves: int
    """How many moves of a model came before it."""


@dataclass(frozen=True, slots=True)
class Replacement:
    """How a parameter came to stand in another's place."""

    old: int
    """The id of the old parameter. Only compared with those that an optimizer keeps alive."""
    site: Location | None
    by_move: bool


@dataclass(frozen=True, slots=True)
class Departure:
    """A move that gave a model's tensor new memory, while something else kept the old."""

    model: weakref.ref[nn.Module]
    path: str
    site: Location | None
    geometry: tuple[object, ...]
    """The tensor's offset and shape, since one storage can hold many."""
    identity: int
    """The id of the tensor object that the model had."""


@dataclass(frozen=True, slots=True)
class Verdict:
    """The findings that explained one mismatch."""

    findings: tuple[Finding, ...]
    simulation: object
    """A token of the simulation that reported them. A tensor can outlive it, as a test's fixture does."""


@dataclass(slots=True)
class History:
    creations: tuple[Creation, ...] = ()
    sources: tuple[weakref.ref[UntypedStorage], ...] = ()
    """The CPU storages that it was computed from, nearest first."""
    values: Values = Values.LOADED
    dropped_move: Location | None = None
    """A line that moved it and threw the result away."""
    uploaded_at: Location | None = None
    """The last line that copied it to a device."""
    is_differentiated: bool = False
    """Whether `autograd.grad` was asked for its gradient, as for the points of a physics-informed network."""
    alias_of: str | None = None
    """The registered name with which it shared memory until a move."""
    departure: Departure | None = None
    """The move after which the model that had registered it no longer uses it."""
    replacement: Replacement | None = None
    source_version: int | None = None
    """For a kept result: how often the weight behind it had been written when it was first used."""
    blame: Verdict | None = None
    """Why it is on the wrong device, once that was explained. What follows from it is no new fault."""

    @property
    def live_sources(self) -> list[UntypedStorage]:
        return [storage for source in self.sources if (storage := source()) is not None]


def history_of(tensor: Tensor) -> History:
    storage = storage_of(tensor)
    return History() if storage is None else history_in(storage)


def history_in(storage: UntypedStorage) -> History:
    history: History | None = vars(storage).get(_RECORD)
    if history is None:
        history = storage_dict(storage)[_RECORD] = History()
    return history
