"""Whether a tensor's values are real. In a dry run, some are stand-ins and some do not exist at all.

The answer is an attribute of the storage, so every view shares it. A storage with no attribute is real.
"""

from dataclasses import dataclass
from typing import Final, NamedTuple

from torch import Tensor, UntypedStorage

from torchstray.compat.backing import backing_storages, storage_dict

_VALUES = "_torchstray_values"


class Range(NamedTuple):
    """What a hollow tensor's values are taken to be like."""

    low: float
    high: float
    skew: float = 1.0
    """Above 1, most values are near `low`, as probabilities over many classes are."""

    @property
    def mean(self) -> float:
        return self.low + (self.high - self.low) / (self.skew + 1)


@dataclass(frozen=True, slots=True)
class Hollow:
    """The storage holds nothing. Values are made up from `range` and `seed` when a few are read."""

    range: Range
    seed: int
    """A copy keeps it and a write changes it, so it tells whether the values would have changed."""
    is_filled: bool = True
    """False for the memory of `empty`, until something is written."""
    copies_real_values: bool = False
    """Whether it stands for an exact copy of real values that were too many to keep."""


class StandIn:
    """The storage holds values, but they were made up, or computed from some that were."""


STAND_IN: Final = StandIn()


def values_in(storage: UntypedStorage) -> Hollow | StandIn | None:
    return vars(storage).get(_VALUES)


def set_values(storage: UntypedStorage, values: Hollow | StandIn | None) -> None:
    storage_dict(storage)[_VALUES] = values


def has_real_values(tensor: Tensor) -> bool:
    """No finding may rest on the values of a tensor for which this is false."""
    return not any(map(values_in, backing_storages(tensor)))


def hollow_of(tensor: Tensor) -> Hollow | None:
    for storage in backing_storages(tensor):
        if isinstance(values := values_in(storage), Hollow):
            return values
    return None
