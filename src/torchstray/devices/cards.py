"""The model of GPU that the simulation says it is."""

import uuid
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

_MIB = 1024**2


@dataclass(frozen=True, kw_only=True)
class GpuSpec:
    """What `torch.cuda.get_device_properties` gives, under its names."""

    name: str
    major: int
    minor: int
    total_memory: int
    multi_processor_count: int
    L2_cache_size: int
    max_threads_per_multi_processor: int = field(default=2048, repr=False)
    max_threads_per_block: int = field(default=1024, repr=False)
    regs_per_multiprocessor: int = field(default=65536, repr=False)
    shared_memory_per_block: int = field(default=48 * 1024, repr=False)
    shared_memory_per_block_optin: int = field(default=163 * 1024, repr=False)
    shared_memory_per_multiprocessor: int = field(default=164 * 1024, repr=False)
    clock_rate: int = field(default=1_410_000, repr=False)
    memory_clock_rate: int = field(default=1_593_000, repr=False)
    memory_bus_width: int = field(default=5120, repr=False)
    warp_size: int = field(default=32, repr=False)
    is_integrated: int = field(default=0, repr=False)
    is_multi_gpu_board: int = field(default=0, repr=False)
    pci_bus_id: int = field(default=0, repr=False)
    pci_device_id: int = field(default=0, repr=False)
    pci_domain_id: int = field(default=0, repr=False)

    @property
    def gcnArchName(self) -> str:  # noqa: N802
        return self.name

    @property
    def uuid(self) -> uuid.UUID:
        return uuid.UUID(int=self.pci_bus_id)

    def __reduce__(self) -> tuple[Any, ...]:
        """A checkpoint that holds a device's properties must open without torchstray."""
        return SimpleNamespace, (), {**vars(self), "gcnArchName": self.gcnArchName, "uuid": self.uuid}


A100 = GpuSpec(
    name="NVIDIA A100-SXM4-80GB",
    major=8,
    minor=0,
    total_memory=81920 * _MIB,
    multi_processor_count=108,
    L2_cache_size=40 * _MIB,
)
# The board has two GPUs, and a program sees each as a card of its own.
_K80 = GpuSpec(
    name="Tesla K80",
    major=3,
    minor=7,
    total_memory=12288 * _MIB,
    multi_processor_count=13,
    L2_cache_size=3 * _MIB // 2,
    regs_per_multiprocessor=131072,
    shared_memory_per_block_optin=48 * 1024,
    shared_memory_per_multiprocessor=112 * 1024,
    is_multi_gpu_board=1,
    memory_clock_rate=2_505_000,
    memory_bus_width=384,
)
_T4 = GpuSpec(
    name="Tesla T4",
    major=7,
    minor=5,
    total_memory=16384 * _MIB,
    multi_processor_count=40,
    memory_clock_rate=5_001_000,
    memory_bus_width=256,
    L2_cache_size=4 * _MIB,
    max_threads_per_multi_processor=1024,
    shared_memory_per_block_optin=64 * 1024,
    shared_memory_per_multiprocessor=64 * 1024,
)
_H100 = GpuSpec(
    name="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    total_memory=81920 * _MIB,
    multi_processor_count=132,
    L2_cache_size=50 * _MIB,
    shared_memory_per_block_optin=227 * 1024,
    shared_memory_per_multiprocessor=228 * 1024,
)

CARDS = {"K80": _K80, "T4": _T4, "A100": A100, "H100": _H100}
"""By the names that `--gpu-model` takes."""
