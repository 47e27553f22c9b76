"""What `torch.cuda` tells of its allocator, and the settings that it takes."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import torch

from torchstray.compat.driver import BINDINGS
from torchstray.compat.patching import Patch
from torchstray.devices.backend import Function
from torchstray.devices.cuda.memory.allocator import Pool, Statistic, Statistics
from torchstray.devices.cuda.memory.gpu import GpuMemory
from torchstray.devices.cuda.memory.tracking import running_tracker, tracker_of
from torchstray.devices.cuda.runtime import gpu
from torchstray.devices.machine import DeviceLike, Machine
from torchstray.devices.replacing import replace_functions, returns

_WITHOUT_EFFECT = [
    "reset_peak_host_memory_stats",
    "reset_accumulated_host_memory_stats",
    "caching_allocator_enable",
    "_record_memory_history",
    "_set_allocator_settings",
    "_accelerator_emptyHostCache",
]


def patches() -> Iterator[Patch]:
    functions: dict[str, Function] = {
        **dict.fromkeys(_WITHOUT_EFFECT, returns(None)),
        # `memory_allocated`, `memory_summary` and the rest are written in Python on top of these.
        **dict.fromkeys(("memory_stats_as_nested_dict", "_accelerator_getDeviceStats"), _statistics),
        **dict.fromkeys(("mem_get_info", "_accelerator_getMemoryInfo"), _free_and_total),
        **dict.fromkeys(("reset_peak_memory_stats", "_accelerator_resetPeakStats"), _reset_peaks),
        **dict.fromkeys(
            ("reset_accumulated_memory_stats", "_accelerator_resetAccumulatedStats"), _reset_sums
        ),
        **dict.fromkeys(("empty_cache", "_accelerator_emptyCache"), _empty_cache),
        "set_per_process_memory_fraction": _set_fraction,
        "get_per_process_memory_fraction": lambda machine, device=None: _memory(machine, device).fraction,
        "device_memory_used": _used,
        "_accelerator_isAllocatorInitialized": returns(True),
        "host_memory_stats_as_nested_dict": lambda machine: {},
        "memory_snapshot": lambda machine, *args, **kwargs: [],
        "get_allocator_backend": returns("native"),
        "list_gpu_processes": returns("no processes are running"),
    }
    targets = (torch.cuda, torch.cuda.memory, BINDINGS)
    yield from replace_functions(targets, functions, "There is no allocator to ask.", backend="cuda")


def _memory(machine: Machine, device: DeviceLike | None) -> GpuMemory:
    memory = tracker_of(machine).gpus[gpu(machine, device)]
    memory.collect()
    return memory


def _statistics(machine: Machine, device: DeviceLike | None = None) -> dict[str, Any]:
    memory = _memory(machine, device)
    allocator = memory.allocator
    small, large = allocator.small, allocator.large
    by_pool = {
        "all": _entries(allocator.statistics, small, large),
        "small_pool": _entries(small.statistics, small),
        "large_pool": _entries(large.statistics, large),
    }
    return {
        **{name: {pool: asdict(by_pool[pool][name]) for pool in by_pool} for name in by_pool["all"]},
        **{name: asdict(Statistic()) for name in ("oversize_allocations", "oversize_segments")},
        "num_alloc_retries": allocator.retries,
        "num_ooms": memory.failures,
        "num_device_alloc": allocator.statistics.segment.allocated,
        "num_device_free": allocator.statistics.segment.freed,
        "num_sync_all_streams": 0,
        "max_split_size": -1,
    }


def _entries(statistics: Statistics, *pools: Pool) -> dict[str, Statistic]:
    """Of the free parts of split segments, only the present figures are known."""
    split = [size for pool in pools for size, _, block in pool.free if not block.is_whole_segment]
    return vars(statistics) | {
        "active": statistics.allocation,
        "active_bytes": statistics.allocated_bytes,
        "inactive_split": Statistic(len(split), len(split), len(split)),
        "inactive_split_bytes": Statistic(sum(split), sum(split), sum(split)),
    }


def _each_statistic(machine: Machine, device: DeviceLike | None) -> Iterator[Statistic]:
    allocator = _memory(machine, device).allocator
    for statistics in (allocator.statistics, allocator.small.statistics, allocator.large.statistics):
        yield from vars(statistics).values()


def _reset_peaks(machine: Machine, device: DeviceLike | None = None) -> None:
    for statistic in _each_statistic(machine, device):
        statistic.peak = statistic.current


def _reset_sums(machine: Machine, device: DeviceLike | None = None) -> None:
    for statistic in _each_statistic(machine, device):
        statistic.allocated = statistic.freed = 0


def _empty_cache(machine: Machine) -> None:
    """Many programs call it and never ask about memory, so it starts no tracking."""
    if tracker := running_tracker(machine):
        for memory in tracker.gpus.values():
            memory.empty_cache()


def _set_fraction(machine: Machine, fraction: float, device: DeviceLike | None = None) -> None:
    if not isinstance(fraction, float):
        raise TypeError("Invalid type for fraction argument, must be `float`")
    if not 0 <= fraction <= 1:
        raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
    _memory(machine, device).set_fraction(fraction)


def _free_and_total(machine: Machine, device: DeviceLike | None = None) -> tuple[int, int]:
    return _memory(machine, device).free_bytes, machine.card.total_memory


def _used(machine: Machine, device: DeviceLike | None = None) -> int:
    return machine.card.total_memory - _memory(machine, device).free_bytes
