"""DataLoaders that can skip batches. Workers stay real processes, and the last batch stays ragged."""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Self

from torch.utils.data import DataLoader, IterableDataset

from torchstray.compat import data_loading
from torchstray.compat.patching import Patch
from torchstray.dry_run.loops.iterations import site_of_call
from torchstray.dry_run.loops.samplers import Batches
from torchstray.dry_run.loops.short_loop import Context, ShortLoop
from torchstray.dry_run.loops.sources import Source, length_of

_MOST_WORKERS = 2
_OWN_TITLE = "a pass over a DataLoader"
_SOURCE = "_torchstray_source"


def loader_patches(context: Context) -> Iterator[Patch]:
    def lighten(loader: DataLoader[Any]) -> dict[str, int]:
        """Each worker loads batches in advance, which a cut would throw away."""
        if not loader.num_workers or isinstance(loader.dataset, IterableDataset):
            return {}
        return {"num_workers": min(loader.num_workers, _MOST_WORKERS), "prefetch_factor": 1}

    def begin(iterator: Any, loader: DataLoader[Any], indices: Iterator[Any]) -> Iterator[Any]:
        source = vars(iterator)[_SOURCE] = LoaderSource(context, loader, indices)
        weakref.finalize(iterator, source.close).atexit = False
        return source.indices

    def next_batch(iterator: Any, fetch: Callable[[], Any]) -> Any:
        source = vars(iterator).get(_SOURCE)
        return fetch() if source is None else source.next_batch(fetch)

    return data_loading.steering_patches(lighten, begin, next_batch)


class _Indices:
    """Stands in for the sampler's iterator. Workers take from it ahead of the loop."""

    def __init__(self, batches: Batches) -> None:
        self.wanted = 0
        self.on_their_way: deque[int] = deque()
        self._batches = batches

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        number = max(self.wanted, self._batches.position)
        indices = self._batches.take(number)
        self.on_their_way.append(number)
        return indices


class LoaderSource(Source):
    """One pass over a DataLoader. If no loop of the user's takes its batches, it is a loop of its own."""

    def __init__(self, context: Context, loader: DataLoader[Any], indices: Iterator[Any]) -> None:
        self._is_stream = isinstance(loader.dataset, IterableDataset)
        super().__init__(_batches_in(loader))
        self.indices = _Indices(Batches(data_loading.index_sampler(loader), indices, self.total))
        self._context = context
        self._own_loop: ShortLoop | None = None
        self._has_owner = self._has_skipped = False

    def next_batch(self, fetch: Callable[[], Any]) -> Any:
        loop = self._loop_to_lead()
        if loop is not None:
            loop.finish_iteration()
        self._tell_loops(loop)
        try:
            with self._context.clock.loading():
                batch = self._fetch(fetch)
            if loop is not None and not loop.begin_iteration():
                raise StopIteration
        except BaseException:
            self.close()
            raise
        return batch

    def close(self) -> None:
        if self._own_loop is not None:
            self._own_loop.end()

    def _tell_loops(self, own: ShortLoop | None) -> None:
        loops = self._context.activity.thread.loops
        if (taker := own or (loops[-1] if loops else None)) is None:
            return
        taker.workload.has_loader = True
        if taker.is_fetching:
            taker.feeds.has_loader = True
            taker.feeds.note(self)
        else:
            for loop in loops:
                loop.feeds.note_in_body(self)

    def _fetch(self, fetch: Callable[[], Any]) -> Any:
        wanted = self.wanted()
        self._has_skipped |= wanted > self.position
        if self._is_stream:  # It cannot skip, so its next batch stands for the one that is wanted.
            if self._has_skipped and self.total is not None and wanted >= self.total:
                raise StopIteration
            batch = fetch()
            self.indices.on_their_way.clear()
        else:
            self.indices.wanted = wanted
            batch = fetch()
            while self.indices.on_their_way and self.indices.on_their_way.popleft() < wanted:
                batch = fetch()
        self.position = wanted + 1
        return batch

    def _loop_to_lead(self) -> ShortLoop | None:
        """Its own, unless a rewritten loop fetches a batch, or goes on between two."""
        loops = self._context.activity.thread.loops
        if own := self._own_loop:
            later = loops[loops.index(own) + 1 :] if own in loops else None
            self._has_owner |= later is None or any(each.site.title != _OWN_TITLE for each in later)
        self._has_owner |= bool(loops) and loops[-1].is_fetching and loops[-1] is not own
        if self._has_owner:
            self.close()
            return None
        if own is None:
            self._own_loop = ShortLoop(self._context, site_of_call(self._context, _OWN_TITLE))
        return self._own_loop


def _batches_in(loader: DataLoader[Any]) -> int | None:
    if not isinstance(loader.dataset, IterableDataset):
        return length_of(data_loading.index_sampler(loader))
    samples, size = length_of(loader.dataset), loader.batch_size or 1
    return samples and (samples // size if loader.drop_last else -(-samples // size))
