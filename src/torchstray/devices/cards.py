"""The model of GPU that the simulation says it is."""

import uuid
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

from torchstray.device_names import DEFAULT_GPU_MODEL, gpu_model_named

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

    @property
    def context_memory(self) -> int:
        """An allowance for CUDA's context, which keeps a stack for each thread that the card can run."""
        return 50 * _MIB + 2150 * self.multi_processor_count * self.max_threads_per_multi_processor

    @property
    def usable_memory(self) -> int:
        """What is left for torch's allocator."""
        return max(self.total_memory - self.context_memory, 0)

    def __reduce__(self) -> tuple[Any, ...]:
        """A checkpoint that holds a device's properties must open without torchstray."""
        return SimpleNamespace, (), {**vars(self), "gcnArchName": self.gcnArchName, "uuid": self.uuid}


def _card(
    name: str, capability: tuple[int, int], mebibytes: int, processors: int, l2_mebibytes: float, **rest: int
) -> GpuSpec:
    threads, shared_kibibytes, most_for_a_block = _PROCESSORS[capability]
    return GpuSpec(
        name=name,
        major=capability[0],
        minor=capability[1],
        total_memory=mebibytes * _MIB,
        multi_processor_count=processors,
        L2_cache_size=int(l2_mebibytes * _MIB),
        max_threads_per_multi_processor=threads,
        shared_memory_per_multiprocessor=shared_kibibytes * 1024,
        shared_memory_per_block_optin=most_for_a_block * 1024,
        **rest,
    )


def _clocks(megahertz: int, memory_megahertz: int, bus_bits: int) -> dict[str, int]:
    return {
        "clock_rate": 1000 * megahertz,
        "memory_clock_rate": 1000 * memory_megahertz,
        "memory_bus_width": bus_bits,
    }


_PROCESSORS = {
    # By compute capability: a multiprocessor's threads, its KiB of shared memory, and the most for one block.
    (3, 7): (2048, 112, 48),
    (7, 5): (1024, 64, 64),
    (8, 0): (2048, 164, 163),
    (8, 6): (1536, 100, 99),
    (8, 9): (1536, 100, 99),
    (9, 0): (2048, 228, 227),
}
# The board has two GPUs, and a program sees each as a card of its own.
_K80 = {"regs_per_multiprocessor": 131072, "is_multi_gpu_board": 1, **_clocks(824, 2505, 384)}

CARDS = {
    "K80": _card("Tesla K80", (3, 7), 11_441, 13, 1.5, **_K80),
    "RTX-3060": _card("NVIDIA GeForce RTX 3060", (8, 6), 12_037, 28, 2.25, **_clocks(1777, 7501, 192)),
    "T4": _card("Tesla T4", (7, 5), 14_930, 40, 4, **_clocks(1590, 5001, 256)),
    "L4": _card("NVIDIA L4", (8, 9), 22_563, 58, 48, **_clocks(2040, 6251, 192)),
    "A10": _card("NVIDIA A10", (8, 6), 22_590, 72, 6, **_clocks(1695, 6251, 384)),
    "RTX-4090": _card("NVIDIA GeForce RTX 4090", (8, 9), 24_080, 128, 72, **_clocks(2520, 10501, 384)),
    "RTX-3090": _card("NVIDIA GeForce RTX 3090", (8, 6), 24_259, 82, 6, **_clocks(1695, 9751, 384)),
    "A100-40GB": _card("NVIDIA A100-SXM4-40GB", (8, 0), 40_442, 108, 40, **_clocks(1410, 1215, 5120)),
    "L40S": _card("NVIDIA L40S", (8, 9), 45_589, 142, 96, **_clocks(2520, 9001, 384)),
    "H100": _card("NVIDIA H100 80GB HBM3", (9, 0), 81_080, 132, 50, **_clocks(1980, 2619, 5120)),
    "A100": _card("NVIDIA A100-SXM4-80GB", (8, 0), 81_154, 108, 40, **_clocks(1410, 1593, 5120)),
    "H200": _card("NVIDIA H200", (9, 0), 143_156, 132, 60, **_clocks(1980, 3201, 6016)),
}
"""By the names that `--gpu-model` takes. The memory is what torch reports: less than the label says."""


def title_of(card: GpuSpec) -> str:
    """For a report. A card whose memory was changed is no longer the one that it is named after."""
    return card.name if card in CARDS.values() else "simulated card"


def card_for(model: str | None = None, memory: int | None = None) -> GpuSpec:
    """The card of that name, or the default one, with `memory` bytes if that is given."""
    card = CARDS[gpu_model_named(DEFAULT_GPU_MODEL if model is None else model)]
    return card if memory is None else replace(card, total_memory=memory)
