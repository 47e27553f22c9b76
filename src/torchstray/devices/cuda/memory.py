"""The allocator's statistics and settings."""

from collections.abc import Iterator
from typing import Any

import torch

from torchstray.compat.driver import BINDINGS
from torchstray.compat.patching import Patch
from torchstray.devices.backend import Function
from torchstray.devices.cuda.allocator import Usage, allocator_of
from torchstray.devices.cuda.runtime import gpu
from torchstray.devices.machine import DeviceLike, Machine
from torchstray.devices.replacing import replace_functions, returns

_POOLED = [
    "allocation",
    "segment",
    "active",
    "inactive_split",
    "allocated_bytes",
    "reserved_bytes",
    "active_bytes",
    "inactive_split_bytes",
    "requested_bytes",
]
# No memory is cached, so as much is reserved as is in use.
_IN_BYTES = ("allocated_bytes", "reserved_bytes", "active_bytes", "requested_bytes")
_UNPOOLED = ("oversize_allocations", "oversize_segments")
_COUNTS = [
    "num_alloc_retries",
    "num_ooms",
    "max_split_size",
    "num_sync_all_streams",
    "num_device_alloc",
    "num_device_free",
]
_WITHOUT_EFFECT = [
    "empty_cache",
    "reset_accumulated_memory_stats",
    "reset_peak_host_memory_stats",
    "reset_accumulated_host_memory_stats",
    "set_per_process_memory_fraction",
    "caching_allocator_enable",
    "_record_memory_history",
    "_set_allocator_settings",
    "_accelerator_emptyCache",
    "_accelerator_emptyHostCache",
    "_accelerator_resetAccumulatedStats",
]


def patches() -> Iterator[Patch]:
    functions: dict[str, Function] = {
        **dict.fromkeys(_WITHOUT_EFFECT, returns(None)),
        # `memory_allocated`, `memory_summary` and the rest are written in Python on top of these.
        **dict.fromkeys(("memory_stats_as_nested_dict", "_accelerator_getDeviceStats"), _statistics),
        **dict.fromkeys(("mem_get_info", "_accelerator_getMemoryInfo"), _free_and_total),
        **dict.fromkeys(("reset_peak_memory_stats", "_accelerator_resetPeakStats"), _reset_peak),
        "_accelerator_isAllocatorInitialized": returns(True),
        "host_memory_stats_as_nested_dict": lambda machine: {},
        "memory_snapshot": lambda machine, *args, **kwargs: [],
        "device_memory_used": returns(0),
        "get_per_process_memory_fraction": returns(1.0),
        "get_allocator_backend": returns("native"),
        "list_gpu_processes": returns("no processes are running"),
    }
    targets = (torch.cuda, torch.cuda.memory, BINDINGS)
    yield from replace_functions(targets, functions, "There is no allocator to ask.", backend="cuda")


def _usage(machine: Machine, device: DeviceLike | None) -> Usage:
    return allocator_of(machine).usage[gpu(machine, device)]


def _statistics(machine: Machine, device: DeviceLike | None = None) -> dict[str, Any]:
    pools = {
        name: {pool: _figures(Usage()) for pool in ("all", "small_pool", "large_pool")} for name in _POOLED
    }
    for name in _IN_BYTES:
        pools[name]["all"] = _figures(_usage(machine, device))
    return {**pools, **{name: _figures(Usage()) for name in _UNPOOLED}, **dict.fromkeys(_COUNTS, 0)}


def _figures(usage: Usage) -> dict[str, int]:
    return {"current": usage.current, "peak": usage.peak, "allocated": usage.allocated, "freed": usage.freed}


def _reset_peak(machine: Machine, device: DeviceLike | None = None) -> None:
    usage = _usage(machine, device)
    usage.peak = usage.current


def _free_and_total(machine: Machine, device: DeviceLike | None = None) -> tuple[int, int]:
    total = machine.card.total_memory
    return max(total - _usage(machine, device).current, 0), total
