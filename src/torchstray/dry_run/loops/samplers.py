"""Gets the indices of any batch, in a time that does not grow with the data set."""

import itertools
import math
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any

import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from torchstray.compat.patching import Patch
from torchstray.dry_run.loops.sources import length_of

_SECONDS_TO_SKIP = 0.05
_MOST_TO_SHUFFLE = 50_000
_GOLDEN_SECTION = 0.618
_REASON = "It would list and shuffle every index, in each epoch."


class Batches:
    """A sampler's batches of indices, of which some may be left out."""

    def __init__(self, sampler: Any, batches: Iterator[Any], total: int | None) -> None:
        self.position = 0
        self._sampler, self._batches, self._total = sampler, batches, total
        self._taken = 0
        """From the sampler, which falls behind `position` if it is too slow to skip."""

    def take(self, number: int) -> Any:
        """Batch `number`, or one that is like it."""
        is_skipping, self.position = number > self.position, number + 1
        if is_skipping and not self._is_sequential():
            deadline = monotonic() + _SECONDS_TO_SKIP
            while self._taken < number and monotonic() < deadline:
                self._next()
        if self._taken == number:
            return self._next()
        if self._total is not None and number >= self._total:
            raise StopIteration
        if self._is_sequential():
            size = self._sampler.batch_size
            return list(range(len(self._sampler.sampler))[number * size : (number + 1) * size])
        batch = self._next()
        return batch[: self._size_of_last()] if number + 1 == self._total and type(batch) is list else batch

    def _next(self) -> Any:
        self._taken += 1
        return next(self._batches)

    def _is_sequential(self) -> bool:
        return type(self._sampler) is BatchSampler and type(self._sampler.sampler) is SequentialSampler

    def _size_of_last(self) -> int | None:
        if not isinstance(self._sampler, BatchSampler) or vars(self._sampler).get("drop_last", True):
            return None
        samples, size = length_of(vars(self._sampler).get("sampler")), vars(self._sampler).get("batch_size")
        return (samples % size or None) if samples and size else None


def sampler_patches() -> Iterator[Patch]:
    yield _lazy(RandomSampler, lambda sampler: length_of(sampler.data_source), _random_indices)
    yield _lazy(DistributedSampler, lambda sampler: length_of(sampler.dataset), _indices_of_rank)


def _lazy(
    kind: type, size_of: Callable[[Any], int | None], indices: Callable[[Any, int], Iterator[int]]
) -> Patch:
    original = vars(kind)["__iter__"]

    def iterate(sampler: Any) -> Any:
        size = size_of(sampler) or 0
        return indices(sampler, size) if size > _MOST_TO_SHUFFLE else original(sampler)

    return Patch(kind, "__iter__", iterate, _REASON)


def _random_indices(sampler: RandomSampler, size: int) -> Iterator[int]:
    generator = sampler.generator
    first = torch.randint(size, (), generator=generator, device=generator.device if generator else "cpu")
    return _scattered(range(sampler.num_samples), size, int(first))


def _indices_of_rank(sampler: DistributedSampler[Any], size: int) -> Iterator[int]:
    places = range(sampler.rank, sampler.total_size, sampler.num_replicas)
    if sampler.shuffle:
        return _scattered(places, size, sampler.seed + sampler.epoch)
    return (place % size for place in places)


def _scattered(places: range, size: int, first: int) -> Iterator[int]:
    """Items of a permutation that needs no memory: it steps by a number that has no factor of `size`."""
    stride = next(each for each in itertools.count(int(size * _GOLDEN_SECTION)) if math.gcd(each, size) == 1)
    return ((first + place * stride) % size for place in places)
