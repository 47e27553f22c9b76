"""The private parts of `DataLoader` through which a pass over it is steered."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter, _MultiProcessingDataLoaderIter

from torchstray.compat.patching import Patch, patched

_REASON = "A DataLoader has no way to skip batches."


def index_sampler(loader: DataLoader[Any]) -> Any:
    """What gives the indices of each batch."""
    return loader._index_sampler


def steering_patches(
    settings_for: Callable[[DataLoader[Any]], Mapping[str, int]],
    begin: Callable[[Any, DataLoader[Any], Iterator[Any]], Iterator[Any]],
    next_batch: Callable[[Any, Callable[[], Any]], Any],
) -> Iterator[Patch]:
    """Patches that pass a loader's iterator to `begin` at each pass, and to `next_batch` for each batch.

    `begin` replaces the iterator over indices. `settings_for` gives attributes that workers are started with.
    """
    base, parallel = _BaseDataLoaderIter, _MultiProcessingDataLoaderIter
    construct, start_workers, reset, fetch = base.__init__, parallel.__init__, base._reset, base.__next__

    def constructed(iterator: Any, loader: DataLoader[Any]) -> None:
        construct(iterator, loader)
        if not isinstance(iterator, parallel):  # That one is reset before it begins.
            iterator._sampler_iter = begin(iterator, loader, iterator._sampler_iter)

    def with_workers(iterator: Any, loader: DataLoader[Any]) -> None:
        with patched(Patch(vars(loader), *setting, _REASON) for setting in settings_for(loader).items()):
            start_workers(iterator, loader)

    def was_reset(iterator: Any, loader: DataLoader[Any], first_iter: bool = False) -> None:
        reset(iterator, loader, first_iter)
        iterator._sampler_iter = begin(iterator, loader, iterator._sampler_iter)

    yield Patch(base, "__init__", constructed, _REASON)
    yield Patch(parallel, "__init__", with_workers, _REASON)
    yield Patch(base, "_reset", was_reset, _REASON)
    yield Patch(base, "__next__", lambda iterator: next_batch(iterator, partial(fetch, iterator)), _REASON)
