"""Whether a GPU's peak fits, given how far the model of its memory may be wrong."""

from torchstray.devices.cuda.memory.gpu import GpuMemory
from torchstray.report.memory import (
    ALLOCATED_ERROR,
    RESERVED_ERROR,
    DeviceMemory,
    Fit,
    MemoryKind,
    MemorySample,
)


def summary_of(gpu: GpuMemory, *, has_failed: bool, leaks: bool) -> DeviceMemory:
    history = gpu.history
    by_kind = dict.fromkeys(MemoryKind, 0)
    for allocation in history.at_peak():
        by_kind[allocation.kind] += allocation.size
    return DeviceMemory(
        device=str(gpu.device),
        card=gpu.card.name,
        capacity=gpu.card.total_memory,
        context=gpu.card.context_memory,
        peak_allocated=history.peak_allocated,
        peak_reserved=history.peak_reserved,
        fit=Fit.GROWING if leaks else _fit(gpu, has_failed),
        by_kind=by_kind,
        timeline=tuple(MemorySample(dict(sample.by_kind), sample.reserved) for sample in history.samples),
    )


def _fit(gpu: GpuMemory, has_failed: bool) -> Fit:
    """Reserved memory counts only after a failure. Until then, much of it is a cache that can be emptied."""
    limit = max(gpu.allocator.limit, 1)
    allocated, reserved = gpu.history.peak_allocated / limit, gpu.history.peak_reserved / limit
    if not has_failed:
        return Fit.TIGHT if allocated > 1 - RESERVED_ERROR else Fit.FITS
    is_marginal = allocated <= 1 + ALLOCATED_ERROR and reserved <= 1 + RESERVED_ERROR
    return Fit.TIGHT if gpu.has_overflowed and is_marginal else Fit.OVER
