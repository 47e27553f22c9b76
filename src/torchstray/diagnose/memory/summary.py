"""Whether a GPU's peak fits, given how far the model of its memory may be wrong."""

from torchstray.devices.cards import title_of
from torchstray.devices.cuda.memory.gpu import GpuMemory
from torchstray.report.memory import (
    ALLOCATED_ERROR,
    RESERVED_ERROR,
    DeviceMemory,
    Fit,
    MemoryKind,
    MemorySample,
)

_COMPILING_SAVES = 0.5
"""Of the activations, at most, by assumption."""


def summary_of(gpu: GpuMemory, fit: Fit, kept_by_cut_iterations: int) -> DeviceMemory:
    history = gpu.history
    return DeviceMemory(
        device=str(gpu.device),
        card=title_of(gpu.card),
        capacity=gpu.card.total_memory,
        context=gpu.card.context_memory,
        peak_allocated=history.peak_allocated,
        peak_reserved=history.peak_reserved,
        fit=fit,
        by_kind=_by_kind(gpu),
        kept_by_cut_iterations=kept_by_cut_iterations,
        timeline=tuple(MemorySample(dict(sample.by_kind), sample.reserved) for sample in history.samples),
    )


def fit_of(gpu: GpuMemory, *, has_failed: bool, is_compiled: bool) -> Fit:
    """Reserved memory counts only after a failure. Until then, much of it is a cache that can be emptied."""
    limit = max(gpu.allocator.limit, 1)
    allocated, reserved = gpu.history.peak_allocated / limit, gpu.history.peak_reserved / limit
    if not has_failed:
        return Fit.TIGHT if allocated > 1 - RESERVED_ERROR else Fit.FITS
    is_marginal = allocated <= 1 + ALLOCATED_ERROR and reserved <= 1 + RESERVED_ERROR
    if is_compiled:
        is_marginal |= allocated - _COMPILING_SAVES * _by_kind(gpu)[MemoryKind.ACTIVATIONS] / limit <= 1
    return Fit.TIGHT if gpu.has_overflowed and is_marginal else Fit.OVER


def _by_kind(gpu: GpuMemory) -> dict[MemoryKind, int]:
    by_kind = dict.fromkeys(MemoryKind, 0)
    for allocation in gpu.history.at_peak():
        by_kind[allocation.kind] += allocation.size
    return by_kind
