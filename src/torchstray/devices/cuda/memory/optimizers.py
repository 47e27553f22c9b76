"""The temporaries of torch's optimizers. On a GPU each is a whole copy of the parameters, made by `foreach`.

The simulator updates one parameter at a time, so that its values are the CPU's.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchstray.compat.backing import backing_storages
from torchstray.devices.cuda.memory.gpu import GpuMemory, Pointer
from torchstray.devices.cuda.memory.tracker import MemoryTracker
from torchstray.devices.placement import place_of
from torchstray.report.memory import MemoryKind

_COPIES = {
    "adadelta": (2, 3),
    "adagrad": (2, 2),
    "adam": (1, 1),
    "adamax": (1, 1),
    "nadam": (1, 2),
    "radam": (1, 1),
    "rmsprop": (1, 2),
    "rprop": (1, 1),
    "sgd": (0, 1),
}
"""The copies held at once: by default, and with `maximize` or a weight decay that is added to gradients."""


def uses_foreach(arguments: Mapping[str, Any]) -> bool:
    """Whether an update with these arguments runs the foreach kernels on CUDA."""
    if arguments.get("foreach") is not None:
        return bool(arguments["foreach"])
    return arguments.get("fused") is None and not arguments.get("differentiable")


def allocate_temporaries(tracker: MemoryTracker, name: str, arguments: Mapping[str, Any]) -> list[Pointer]:
    """For the update function of that name. It takes one device and dtype after another."""
    decays = arguments.get("weight_decay") and not arguments.get("decoupled_weight_decay")
    copies = _COPIES[name][bool(decays or arguments.get("maximize"))]
    pointers: list[Pointer] = []
    for (gpu, _), sizes in _sizes_by_group(tracker, arguments["params"]).items():
        pointers = [gpu.allocate(size, MemoryKind.OPTIMIZER) for size in sizes * copies]
        if name == "rprop":  # It masks one gradient after another.
            gpu.allocate_each((), [max(sizes) // 4, max(sizes)])
    return pointers


def _sizes_by_group(
    tracker: MemoryTracker, parameters: Sequence[Tensor]
) -> dict[tuple[GpuMemory, torch.dtype], list[int]]:
    groups = defaultdict(list)
    for parameter in parameters:
        if gpu := tracker.gpus.get(place_of(parameter)):  # type: ignore[arg-type]
            # A sharded parameter stores less than its shape says.
            size = min(parameter.nbytes, backing_storages(parameter)[0].nbytes())
            groups[gpu, parameter.dtype].append(size)
    return groups
