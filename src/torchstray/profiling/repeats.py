"""Notices data that is uploaded again and again, and has not changed in between.

A data set's batches come round again in each epoch, and are no fault. So an upload is a repeat only if a
model holds the data, or if its line uploaded the very same data the time before. Of hollow and stand-in
values nothing is known, so their uploads are never repeats.
"""

import ctypes
import zlib
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, UntypedStorage

from torchstray.analysis.stack import current_phase
from torchstray.compat.backing import storage_dict
from torchstray.compat.frames import caller_site
from torchstray.compat.kernels import unseen_by_dispatch_modes
from torchstray.compat.storage import storage_of
from torchstray.diagnose.watches.live_objects import LiveObjects
from torchstray.profiling import constants
from torchstray.profiling.constants import Constant
from torchstray.profiling.steps import Steps
from torchstray.profiling.totals import NOTHING, Totals
from torchstray.state.values import has_real_values

_UPLOADS = "_torchstray_uploads"
"""On a storage: the `_Uploads` of each of its views, by digest."""
_TOO_OFTEN = 3
_MOST_VIEWS = 64
_MOST_STREAKS = 4096
_MOST_FRUITLESS_SEARCHES = 16

_Key = TypeVar("_Key")


@dataclass
class Repeat:
    """All the repeated uploads of one constant, or of its like in each instance of a class."""

    constant: Constant
    totals: Totals = NOTHING
    spans_steps: bool = False


@dataclass
class _Uploads:
    """The uploads of one piece of data."""

    digest: Hashable
    totals: Totals = NOTHING
    steps: int = 0
    """In how many different steps, or calls of a model, it was uploaded."""
    last_step: int = -1
    repeat: Repeat | None = None

    def add(self, upload: Totals, step: int) -> None:
        self.totals = self.totals.plus(upload)
        self.steps += step != self.last_step
        self.last_step = step
        if self.repeat is not None:
            self.repeat.totals = self.repeat.totals.plus(upload)
            self.repeat.spans_steps |= self.steps >= _TOO_OFTEN

    @property
    def has_just_repeated(self) -> bool:
        return self.totals.to_device == _TOO_OFTEN


class Repeats:
    def __init__(self, live_objects: LiveObjects, steps: Steps) -> None:
        self._live_objects = live_objects
        self._steps = steps
        self._streaks: dict[Hashable, _Uploads] = {}
        """For each line and module, its latest uploads in a row of the same data."""
        self._repeats: dict[Hashable, Repeat] = {}
        self._fruitless: Counter[Hashable] = Counter()
        """For each line, how often no model turned out to hold what it uploads."""

    def __iter__(self) -> Iterator[Repeat]:
        """Leaves out repeats within a program's set-up, which may copy one tensor for each of its layers."""
        for repeat in self._repeats.values():
            is_in_stepless_program = not self._steps.count and not repeat.constant.is_rebuilt
            if repeat.constant.is_held or repeat.spans_steps or is_in_stepless_program:
                yield repeat

    def on_upload(self, source: Tensor, upload: Totals) -> None:
        storage = storage_of(source)
        if storage is None or not _is_plain_data(source) or not has_real_values(source):
            return
        digest, site = _digest(source), caller_site()
        own = _uploads_of(storage_dict(storage).setdefault(_UPLOADS, {}), digest, digest, _MOST_VIEWS)
        own.add(upload, self._steps.count)
        if own.has_just_repeated and self._is_worth_a_search(site):
            self._confirm(own, constants.held_by_model(self._live_objects, storage))
            self._fruitless[site] += own.repeat is None
        if own.repeat is None:
            self._extend_streak((site, self._steps.running_module), source, storage, own, upload)

    def _extend_streak(
        self, key: Hashable, source: Tensor, storage: UntypedStorage, own: _Uploads, upload: Totals
    ) -> None:
        streak = _uploads_of(self._streaks, key, own.digest, _MOST_STREAKS)
        streak.add(upload, self._steps.count)
        if streak.has_just_repeated:
            is_rebuilt = own.totals.to_device < _TOO_OFTEN
            self._confirm(
                streak, constants.identify(self._live_objects, source, storage, is_rebuilt=is_rebuilt)
            )

    def _is_worth_a_search(self, site: Hashable) -> bool:
        """A search walks every model, and a model may upload its own batches."""
        return self._fruitless[site] < _MOST_FRUITLESS_SEARCHES and current_phase().is_computing

    def _confirm(self, uploads: _Uploads, constant: Constant | None) -> None:
        if constant is not None:
            uploads.repeat = self._repeats.setdefault(constant.cause, Repeat(constant))
            uploads.repeat.totals = uploads.repeat.totals.plus(uploads.totals)
            uploads.repeat.spans_steps |= uploads.steps >= _TOO_OFTEN


def _uploads_of(entries: dict[_Key, _Uploads], key: _Key, digest: Hashable, most: int) -> _Uploads:
    """The entry under `key`, or a new one if that was of other data. Only the latest `most` are kept."""
    known = entries.pop(key, None)
    if len(entries) >= most:
        del entries[next(iter(entries))]
    entries[key] = uploads = known if known is not None and known.digest == digest else _Uploads(digest)
    return uploads


def _is_plain_data(tensor: Tensor) -> bool:
    """A weight that is kept on the CPU, and is uploaded for each use, is offloaded on purpose."""
    return (
        type(tensor) is Tensor
        and tensor.layout is torch.strided
        and not (tensor.requires_grad or tensor.is_nested or tensor.is_quantized)
    )


def _digest(tensor: Tensor) -> Hashable:
    """Of the values, since the version counter misses writes through NumPy, and data that is made anew."""
    with unseen_by_dispatch_modes():
        packed = tensor.contiguous()
    data = (ctypes.c_char * packed.nbytes).from_address(packed.data_ptr())
    return tensor.shape, tensor.dtype, zlib.crc32(data)
