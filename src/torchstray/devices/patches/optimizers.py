"""Optimizers take the steps that they take on a CPU, and group their tensors by simulated device."""

import inspect
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchstray.compat import internals
from torchstray.compat.backing import PLAIN_TYPES
from torchstray.compat.function_modes import is_alone, is_on
from torchstray.compat.optimizers import CAPTURE_CHECK, GATHERS, UPDATES
from torchstray.compat.patching import Patch
from torchstray.compat.storage import disable_torch_function
from torchstray.devices.backend import Function
from torchstray.devices.calls import compute
from torchstray.devices.handlers.queries import tag_gradient
from torchstray.devices.machine import Machine
from torchstray.devices.mode import common_tag
from torchstray.devices.replacing import around_internal, returns
from torchstray.state.tags import CPU


def patches() -> Iterator[Patch]:
    yield around_internal(internals.FOREACH_DEVICES, returns([]))
    yield around_internal(internals.GROUP_TENSORS, _group)
    for update in UPDATES:
        names = list(inspect.signature(update.value).parameters)
        yield around_internal(update, partial(_update, names))
    for gather in GATHERS:
        yield around_internal(gather, _gather)
    yield around_internal(CAPTURE_CHECK, _check_capture)


def _check_capture(machine: Machine, original: Function, optimizer: Optimizer, /) -> None:
    """All that is left for it to do is to initialise the device, and to warn about `capturable`."""
    if not machine.is_initialized or any(group.get("capturable") for group in optimizer.param_groups):
        original(optimizer)


def _update(names: Sequence[str], machine: Machine, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Check an update's tensors at once. If they agree, none of its many small calls can be refused."""
    arguments = dict(zip(names, args, strict=False)) | kwargs
    counters = arguments.pop("state_steps", ())
    with disable_torch_function():
        device = common_tag(arguments.values(), machine.key, None)
        counted_on = common_tag(counters, machine.key, None)
    # SGD makes its buffers in its first update, and they need tags and sites.
    buffers = arguments.get("momentum_buffer_list", ())
    if (
        not (isinstance(device, torch.device) and device is not CPU and is_alone())
        or any(buffer is None for buffer in buffers)
        or counted_on not in (None, _counter_place(arguments, device))
        or arguments.get("capturable")
        or arguments.get("differentiable")
    ):
        return original(*args, **kwargs)
    with disable_torch_function():
        return compute(machine, device, original, args, kwargs)


def _counter_place(arguments: dict[str, Any], device: torch.device) -> torch.device:
    return device if arguments.get("fused") else CPU


def _gather(
    machine: Machine, original: Function, optimizer: Optimizer, group: dict[str, Any], /, *lists: Any
) -> Any:
    """Once every parameter has its state, listing them makes no tensor and asks for no device."""
    parameters = group["params"]
    if not (is_alone() and PLAIN_TYPES.issuperset(map(type, parameters))):
        return original(optimizer, group, *lists)
    with disable_torch_function():
        trained = [(parameter, grad) for parameter in parameters if (grad := parameter.grad) is not None]
        if all(optimizer.state.get(parameter) for parameter, _ in trained):
            for parameter, grad in trained:
                tag_gradient(machine, grad, parameter)
            return original(optimizer, group, *lists)
    return original(optimizer, group, *lists)


def _group(
    machine: Machine, original: Function, lists: Sequence[Sequence[Tensor | None]], with_indices: bool, /
) -> Any:
    """Group by real device and dtype as usual, and then split each group by its simulated devices."""
    if not is_on():
        return original(lists, with_indices)
    groups: dict[tuple[torch.device, torch.dtype], tuple[list[list[Tensor | None]], list[int]]] = {}
    with disable_torch_function():
        real_groups = original(lists, True)
    for (_, dtype), (_, indices) in real_groups.items():
        for index in indices:
            device = machine.locate(lists[0][index])
            columns, kept = groups.setdefault((device, dtype), ([[] for _ in lists], []))
            for column, tensors in zip(columns, lists, strict=True):
                column.extend(tensors[index : index + 1])
            if with_indices:
                kept.append(index)
    return groups
