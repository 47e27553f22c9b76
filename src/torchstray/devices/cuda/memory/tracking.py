"""Switches on the tracking of memory, and follows what no operator shows: moves, optimizers and autocast."""

import gc
import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from torchstray.compat.backing import PLAIN_TYPES, backing_storages
from torchstray.compat.function_modes import is_on
from torchstray.compat.optimizers import UPDATES
from torchstray.compat.patching import Patch, patched
from torchstray.compat.storage import disable_torch_function
from torchstray.devices.backend import Function
from torchstray.devices.cuda.memory import buckets, optimizers
from torchstray.devices.cuda.memory.fused_hook import FusedMemoryHook
from torchstray.devices.cuda.memory.hook import MemoryHook
from torchstray.devices.cuda.memory.tracker import MemoryTracker, pointer_of
from torchstray.devices.handlers.moves import CONVERSIONS
from torchstray.devices.interception import intercept, intercept_backward
from torchstray.devices.machine import Machine
from torchstray.devices.placement import place, place_of, tensors_in
from torchstray.devices.replacing import around, around_internal
from torchstray.report.memory import MemoryKind
from torchstray.state import tags

_LATE_START = (
    "Memory was counted from the program's first question about it, so a peak before that was missed. "
    "With `--gpu-model` it is counted from the start."
)


class _Tracking:
    tracker: MemoryTracker | None = None


def running_tracker(machine: Machine) -> MemoryTracker | None:
    """The machine's tracker, if somebody has asked for it."""
    return machine.part(_Tracking).tracker


def tracker_of(machine: Machine, *, from_zero: bool = False) -> MemoryTracker:
    """The machine's tracker, which counts from now on if it has not yet.

    It starts with the tensors that are alive, unless `from_zero` says that the program has yet to begin.
    """
    with machine.lock:
        tracking = machine.part(_Tracking)
        if tracking.tracker is None:
            tracking.tracker = MemoryTracker(machine)
            _install(machine, tracking.tracker)
            if not from_zero:
                _count_live_tensors(tracking.tracker)
            if machine.operations:
                machine.add_caveat(_LATE_START)
    return tracking.tracker


def _install(machine: Machine, tracker: MemoryTracker) -> None:
    hook = MemoryHook(tracker)
    machine.hooks.add(hook)
    machine.hooks.add(FusedMemoryHook(tracker))
    intercept(machine, CONVERSIONS, partial(_convert, tracker))
    intercept_backward(machine, partial(_run_backward, tracker))
    machine.cleanup.enter_context(patched(_patches(tracker, hook)))


def _patches(tracker: MemoryTracker, hook: MemoryHook) -> Iterator[Patch]:
    yield from buckets.patches(tracker)
    for update in UPDATES:
        names = list(inspect.signature(inspect.unwrap(update.value)).parameters)
        yield around_internal(update, partial(_update, tracker, update.name, names))
    yield around(
        torch, "clear_autocast_cache", partial(_clear_casts, hook), "It frees the 16-bit copies of weights."
    )
    yield around(UntypedStorage, "resize_", _resize, "FSDP frees its weights with it.")
    yield around(Tensor, "set_", partial(_set, tracker), "`torch.load` and `deepcopy` make tensors with it.")


def _count_live_tensors(tracker: MemoryTracker) -> None:
    """A tagged storage has a Python object even if only a graph holds it. torch 2.9 hides those from `gc`."""
    gc.collect()
    living = gc.get_objects()
    for storage in (value for value in living if type(value) is UntypedStorage):
        tracker.count(storage, tags.storage_tag(storage), MemoryKind.OTHER)
    tensors = [value for value in living if type(value) in PLAIN_TYPES]
    with disable_torch_function():
        tracker.count_tensors(tensors, MemoryKind.OTHER)
        for leaf in (tensor for tensor in tensors if tensor.is_leaf and tensor.grad is not None):
            for storage in backing_storages(leaf.grad):
                tracker.count(storage, tags.tag_of(leaf), MemoryKind.GRADIENTS)


def _convert(tracker: MemoryTracker, args: tuple[Any, ...], call: Callable[[], Any]) -> Any:
    """The simulator may copy twice where CUDA copies once, so only the result counts."""
    if tracker.thread.kept is not None:
        return call()
    with tracker.muted():
        result = call()
    source = args[0] if args and isinstance(args[0], Tensor) else None
    if not isinstance(result, Tensor) or result is source:
        return result
    origin = None if source is None else place_of(source)
    if type(source) is Parameter:
        kind = MemoryKind.WEIGHTS
    else:
        kind = MemoryKind.ACTIVATIONS if origin in tracker.gpus else MemoryKind.OTHER
    tracker.count_tensors([result], kind)
    with disable_torch_function():
        if origin is not None and origin is not place_of(result) and (node := result.grad_fn):
            node.register_hook(partial(_return_gradients, tracker, origin))
    return result


def _return_gradients(
    tracker: MemoryTracker, origin: torch.device, gradients: Sequence[Tensor | None], _: object
) -> None:
    place(gradients, origin)
    tracker.count_tensors(gradients, MemoryKind.ACTIVATIONS)


def _run_backward(tracker: MemoryTracker, args: tuple[Any, ...], backward: Callable[[], Any]) -> Any:
    try:
        gradients = backward()
        tracker.count_tensors([gradients], MemoryKind.GRADIENTS)
        return gradients
    finally:
        tracker.thread.unclaimed.clear()


def _update(
    tracker: MemoryTracker,
    name: str,
    names: Sequence[str],
    machine: Machine,
    original: Function,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    arguments = dict(zip(names, args, strict=False)) | kwargs
    if not optimizers.uses_foreach(arguments):
        return original(*args, **kwargs)
    with disable_torch_function():
        temporaries = optimizers.allocate_temporaries(tracker, name, arguments)
    with tracker.muted():
        result = original(*args, **kwargs)
    # SGD makes its buffers in its first update.
    tracker.count_tensors(tensors_in(arguments.get("momentum_buffer_list", ())), MemoryKind.OPTIMIZER)
    del temporaries
    return result


def _clear_casts(hook: MemoryHook, machine: Machine, original: Function) -> None:
    original()
    hook.clear_autocast_cache()


def _resize(machine: Machine, original: Function, storage: UntypedStorage, size: int) -> Any:
    result = original(storage, size)
    count_resized(machine, storage)
    return result


def count_resized(machine: Machine, storage: UntypedStorage) -> None:
    if (tracker := running_tracker(machine)) and (pointer := pointer_of(storage)):
        tracker.count(storage, pointer.gpu.device, MemoryKind.OTHER)


def _set(tracker: MemoryTracker, machine: Machine, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    if is_on() and tracker.thread.kept is None:
        tracker.count_tensors([result], MemoryKind.OTHER)
    return result
