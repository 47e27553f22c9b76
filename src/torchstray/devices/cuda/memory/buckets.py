"""DistributedDataParallel's buckets, a second copy of the gradients. C++ makes them, and names no GPU."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from torchstray.compat import c10d
from torchstray.compat.patching import Patch
from torchstray.compat.storage import disable_torch_function
from torchstray.devices.backend import Function
from torchstray.devices.cuda.memory.tracker import MemoryTracker
from torchstray.devices.machine import Machine
from torchstray.devices.operator_hook import OperatorCall, OperatorHook, Proceed
from torchstray.devices.placement import place, place_of
from torchstray.devices.replacing import around_internal
from torchstray.report.memory import MemoryKind


class _BucketHook(OperatorHook):
    def __init__(self, tracker: MemoryTracker, device: torch.device) -> None:
        self._tracker, self.device = tracker, device

    def run(self, call: OperatorCall, proceed: Proceed) -> Any:
        result = proceed(call)
        if not call.inputs and isinstance(result, Tensor) and result.is_floating_point():
            place(result, self.device)
            self._tracker.count_tensors([result], MemoryKind.GRADIENTS)
        return result


class _Reducers(WeakKeyDictionary[object, _BucketHook]):
    """The hook of each of DDP's reducers whose weights are on a GPU."""


def patches(tracker: MemoryTracker) -> Iterator[Patch]:
    if torch.distributed.is_available():
        yield around_internal(c10d.BUILD_BUCKETS, partial(_build, tracker))
        yield around_internal(c10d.REBUILD_BUCKETS, _count_buckets)


def _build(
    tracker: MemoryTracker,
    machine: Machine,
    original: Function,
    reducer: object,
    weights: Sequence[Tensor],
    /,
    *args: Any,
) -> None:
    with disable_torch_function():
        if (device := place_of(weights[0])) in tracker.gpus:
            machine.part(_Reducers)[reducer] = _BucketHook(tracker, device)
    _count_buckets(machine, original, reducer, weights, *args)


def _count_buckets(machine: Machine, original: Function, reducer: object, /, *args: Any) -> Any:
    if (hook := machine.part(_Reducers).get(reducer)) is None:
        return original(reducer, *args)
    always_on = [each for each in machine.hooks.all if each.is_always_on]
    return machine.hooks.run([hook, *always_on], hook.device, partial(original, reducer, *args))
