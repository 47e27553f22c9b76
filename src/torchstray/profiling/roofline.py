"""Estimating time: a kernel takes a launch, and the longer of its arithmetic and its memory traffic."""

from dataclasses import dataclass
from enum import Enum

from torchstray.profiling.totals import Totals
from torchstray.report.profile import Cost, Verdict

_GIGA, _TERA, _MICRO = 1e9, 1e12, 1e-6

# No data sheet has these, since they depend on the host. They are assumed, and the report shows them.
LAUNCH_SECONDS = 8 * _MICRO
WAIT_SECONDS = 30 * _MICRO
COPY_SECONDS = 20 * _MICRO
_PAGEABLE_BYTES_PER_SECOND = 10 * _GIGA


class Precision(Enum):
    DOUBLE = "float64"
    SINGLE = "float32"
    TF32 = "TF32"
    HALF = "float16"
    BFLOAT = "bfloat16"


@dataclass(frozen=True)
class Work:
    """What one kernel has to do."""

    flops: int
    precision: Precision
    traffic: int
    """The bytes that it reads and writes."""
    batch_traffic: int
    """The part of those that is not weights or their gradients."""


@dataclass(frozen=True)
class Roofline:
    """A card's peak figures, without sparsity."""

    teraflops: dict[Precision, float]
    """A precision for which the card has no special hardware is left out, and runs as float32."""
    memory_gigabytes: float
    link_gigabytes: float
    """PCIe, one way. Like the memory's, it is per second."""

    def kernel(self, work: Work) -> Totals:
        arithmetic = self._arithmetic(work.flops, work.precision)
        traffic = work.traffic / (self.memory_gigabytes * _GIGA)
        seconds = max(arithmetic, traffic)
        can_halve = Precision.HALF in self.teraflops and work.precision in (Precision.SINGLE, Precision.TF32)
        halved = max(self._arithmetic(work.flops, Precision.HALF), traffic / 2) if can_halve else seconds
        return Totals(
            ops=1,
            flops=work.flops,
            compute_seconds=seconds if arithmetic > traffic else 0,
            memory_seconds=0 if arithmetic > traffic else seconds,
            elementwise_seconds=0 if work.flops else seconds,
            batch_seconds=max(arithmetic, work.batch_traffic / (self.memory_gigabytes * _GIGA)),
            halving_saves=seconds - halved,
        )

    def copy(self, size: int, *, to_host: bool, pageable: bool) -> Totals:
        fastest = size / (self.link_gigabytes * _GIGA)
        seconds = size / _PAGEABLE_BYTES_PER_SECOND if pageable else fastest
        return Totals(
            to_device=int(not to_host),
            to_host=int(to_host),
            bytes=size,
            copy_seconds=COPY_SECONDS + seconds,
            pinning_saves=0 if to_host else seconds - fastest,
        )

    def assumptions(self) -> str:
        peaks = ", ".join(f"{precision.value} {rate:g}" for precision, rate in self.teraflops.items())
        return (
            f"Data sheet: {peaks} TFLOP/s; memory {self.memory_gigabytes:,g} GB/s; "
            f"PCIe {self.link_gigabytes:g} GB/s. Assumed: {LAUNCH_SECONDS / _MICRO:g} us a launch, "
            f"{WAIT_SECONDS / _MICRO:g} us a wait, {COPY_SECONDS / _MICRO:g} us a copy, "
            f"and {_PAGEABLE_BYTES_PER_SECOND / _GIGA:g} GB/s unless memory is pinned."
        )

    def _arithmetic(self, flops: int, precision: Precision) -> float:
        return flops / (self.teraflops.get(precision, self.teraflops[Precision.SINGLE]) * _TERA)


_DOUBLE, _SINGLE, _TF32, _HALF, _BFLOAT = Precision

ROOFLINES = {
    "K80": Roofline({_DOUBLE: 1.455, _SINGLE: 4.37}, 240, 16),
    "T4": Roofline({_DOUBLE: 0.25, _SINGLE: 8.1, _HALF: 65}, 320, 16),
    "A100": Roofline({_DOUBLE: 19.5, _SINGLE: 19.5, _TF32: 156, _HALF: 312, _BFLOAT: 312}, 2039, 32),
    "H100": Roofline({_DOUBLE: 67, _SINGLE: 67, _TF32: 495, _HALF: 989, _BFLOAT: 989}, 3350, 64),
}


def cost_of(tally: Totals) -> Cost:
    seconds = {
        Verdict.LAUNCH: tally.ops * LAUNCH_SECONDS,
        Verdict.TRANSFER: tally.copy_seconds,
        Verdict.SYNC: tally.syncs * WAIT_SECONDS,
        Verdict.MEMORY: tally.memory_seconds,
        Verdict.COMPUTE: tally.compute_seconds,
    }
    return Cost(tally.counts, seconds)


def duration_of(tally: Totals) -> float:
    """Python launches kernels while earlier ones run. Nothing else goes on during a copy or a wait."""
    return (
        max(tally.ops * LAUNCH_SECONDS, tally.kernel_seconds)
        + tally.copy_seconds
        + tally.syncs * WAIT_SECONDS
    )


def verdict_on(tally: Totals) -> Verdict | None:
    seconds = cost_of(tally).seconds
    longest = max(seconds, key=seconds.__getitem__)
    if longest is Verdict.LAUNCH and seconds[longest] < tally.kernel_seconds:
        # The two kinds of kernel together keep the device busy for longer than it takes to launch them.
        return max(Verdict.MEMORY, Verdict.COMPUTE, key=seconds.__getitem__)
    return longest if seconds[longest] else None
