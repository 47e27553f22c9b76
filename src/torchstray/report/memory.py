"""What a run needed of each GPU's memory. All sizes are bytes."""

from dataclasses import dataclass, field
from enum import StrEnum

ALLOCATED_ERROR = 0.03
RESERVED_ERROR = 0.06
"""How far the model's peaks may be from those of CUDA's allocator: see docs/memory.md."""


class MemoryKind(StrEnum):
    WEIGHTS = "weights"
    OPTIMIZER = "optimizer"
    GRADIENTS = "gradients"
    OTHER = "other"
    """Buffers, data that was uploaded, and cuBLAS's workspaces."""
    ACTIVATIONS = "activations"
    """A model's inputs, and whatever forward and backward compute from them."""


class Fit(StrEnum):
    FITS = "fits"
    TIGHT = "tight"
    """The peak is within the model's error of the capacity."""
    OVER = "over"
    GROWING = "growing"
    """It fits at first, and a leak then fills it."""


@dataclass(frozen=True)
class MemorySample:
    by_kind: dict[MemoryKind, int]
    reserved: int


@dataclass(frozen=True, kw_only=True)
class DeviceMemory:
    device: str
    card: str
    capacity: int
    context: int
    """The allowance for CUDA's context, which is outside torch's allocator."""
    peak_allocated: int
    peak_reserved: int
    fit: Fit
    by_kind: dict[MemoryKind, int]
    """At the peak of allocated memory."""
    kept_by_cut_iterations: int = 0
    """What the iterations that a dry run cut would add to the peak, as a list of results does."""
    timeline: tuple[MemorySample, ...] = field(default=(), repr=False, compare=False)
    """Evenly spaced in the order of allocation. Each is the fullest moment of its stretch."""

    @property
    def need(self) -> int:
        """What `nvidia-smi` would show at the peak."""
        return self.peak_reserved + self.context
