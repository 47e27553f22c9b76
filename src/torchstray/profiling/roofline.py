"""Estimating time: a kernel takes a launch, and the longer of its arithmetic and its memory traffic."""

from dataclasses import dataclass
from enum import Enum

from torchstray.profiling.totals import Totals
from torchstray.report.profile import Cost, Verdict

_GIGA, _TERA, _MICRO = 1e9, 1e12, 1e-6

# No data sheet has these, since they depend on the host. They are assumed, and the report shows them.
LAUNCH_SECONDS = 8 * _MICRO
_WAIT_SECONDS = 30 * _MICRO
COPY_SECONDS = 20 * _MICRO
_PAGEABLE_BYTES_PER_SECOND = 10 * _GIGA
# The shares of the peaks that kernels reach. They were chosen to fit an A100: see docs/profile.md.
_MEMORY_SHARE, _TENSOR_CORE_SHARE, _ARITHMETIC_SHARE = 0.65, 0.55, 0.9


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
    memory_bytes: int
    """The bytes that it reads and writes."""
    batch_bytes: int
    """The part of those that is not weights or their gradients."""


@dataclass(frozen=True)
class Roofline:
    """A card's peak figures, without sparsity."""

    teraflops: dict[Precision, float]
    """A precision for which the card has no special hardware is left out, and runs as float32."""
    memory_bandwidth: float
    """In GB/s."""
    link_bandwidth: float
    """Of PCIe, one way, in GB/s."""

    def kernel(self, work: Work) -> Totals:
        arithmetic = self._arithmetic(work.flops, work.precision)
        bandwidth = _MEMORY_SHARE * self.memory_bandwidth * _GIGA
        memory = work.memory_bytes / bandwidth
        seconds = max(arithmetic, memory)
        can_halve = Precision.HALF in self.teraflops and work.precision in (Precision.SINGLE, Precision.TF32)
        halved = max(self._arithmetic(work.flops, Precision.HALF), memory / 2) if can_halve else seconds
        return Totals(
            ops=1,
            flops=work.flops,
            compute_seconds=seconds if arithmetic > memory else 0,
            memory_seconds=0 if arithmetic > memory else seconds,
            elementwise_seconds=0 if work.flops else seconds,
            batch_seconds=max(arithmetic, work.batch_bytes / bandwidth),
            halving_saves=seconds - halved,
            half_flops=work.flops if work.precision in (Precision.HALF, Precision.BFLOAT) else 0,
        )

    def copy(self, size: int, *, to_host: bool, pageable: bool) -> Totals:
        fastest = size / (self.link_bandwidth * _GIGA)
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
            f"Data sheet: {peaks} TFLOP/s; memory {self.memory_bandwidth:,g} GB/s; "
            f"PCIe {self.link_bandwidth:g} GB/s. Assumed: {LAUNCH_SECONDS / _MICRO:g} us a launch, "
            f"{_WAIT_SECONDS / _MICRO:g} us a wait, {COPY_SECONDS / _MICRO:g} us a copy, "
            f"and {_PAGEABLE_BYTES_PER_SECOND / _GIGA:g} GB/s unless memory is pinned. "
            f"Kernels reach {_MEMORY_SHARE:.0%} of the memory's peak, {_TENSOR_CORE_SHARE:.0%} of the tensor "
            f"cores' and {_ARITHMETIC_SHARE:.0%} of other arithmetic's."
        )

    def _arithmetic(self, flops: int, precision: Precision) -> float:
        plain = self.teraflops[Precision.SINGLE]
        peak = self.teraflops.get(precision, plain)
        return flops / (peak * _TERA * (_TENSOR_CORE_SHARE if peak > plain else _ARITHMETIC_SHARE))


_DOUBLE, _SINGLE, _TF32, _HALF, _BFLOAT = Precision

ROOFLINES = {
    "K80": Roofline({_DOUBLE: 1.455, _SINGLE: 4.37}, 240, 16),
    "T4": Roofline({_DOUBLE: 0.25, _SINGLE: 8.1, _HALF: 65}, 320, 16),
    "L4": Roofline({_DOUBLE: 0.47, _SINGLE: 30.3, _TF32: 60, _HALF: 121, _BFLOAT: 121}, 300, 32),
    "A10": Roofline({_DOUBLE: 0.49, _SINGLE: 31.2, _TF32: 62.5, _HALF: 125, _BFLOAT: 125}, 600, 32),
    "L40S": Roofline({_DOUBLE: 1.43, _SINGLE: 91.6, _TF32: 183, _HALF: 362, _BFLOAT: 362}, 864, 32),
    "A100-40GB": Roofline({_DOUBLE: 19.5, _SINGLE: 19.5, _TF32: 156, _HALF: 312, _BFLOAT: 312}, 1555, 32),
    "A100": Roofline({_DOUBLE: 19.5, _SINGLE: 19.5, _TF32: 156, _HALF: 312, _BFLOAT: 312}, 2039, 32),
    "H100": Roofline({_DOUBLE: 67, _SINGLE: 67, _TF32: 495, _HALF: 989, _BFLOAT: 989}, 3350, 64),
    "H200": Roofline({_DOUBLE: 67, _SINGLE: 67, _TF32: 495, _HALF: 989, _BFLOAT: 989}, 4800, 64),
    # GeForce cards multiply 16-bit floats at half their quoted rate when they sum in float32, as torch does.
    "RTX-3060": Roofline({_DOUBLE: 0.2, _SINGLE: 12.7, _TF32: 12.7, _HALF: 25.5, _BFLOAT: 25.5}, 360, 32),
    "RTX-3090": Roofline({_DOUBLE: 0.56, _SINGLE: 35.6, _TF32: 35.6, _HALF: 71, _BFLOAT: 71}, 936, 32),
    "RTX-4090": Roofline({_DOUBLE: 1.29, _SINGLE: 82.6, _TF32: 82.6, _HALF: 165, _BFLOAT: 165}, 1008, 32),
}


def cost_of(totals: Totals) -> Cost:
    seconds = {
        Verdict.LAUNCH: totals.ops * LAUNCH_SECONDS,
        Verdict.TRANSFER: totals.copy_seconds,
        Verdict.SYNC: totals.syncs * _WAIT_SECONDS,
        Verdict.MEMORY: totals.memory_seconds,
        Verdict.COMPUTE: totals.compute_seconds,
    }
    return Cost(totals.counts, seconds)


def duration_of(totals: Totals) -> float:
    """Python launches kernels while earlier ones run. Nothing else goes on during a copy or a wait."""
    return (
        max(totals.ops * LAUNCH_SECONDS, totals.kernel_seconds)
        + totals.copy_seconds
        + totals.syncs * _WAIT_SECONDS
    )


def verdict_on(totals: Totals) -> Verdict | None:
    seconds = cost_of(totals).seconds
    longest = max(seconds, key=seconds.__getitem__)
    if longest is Verdict.LAUNCH and seconds[longest] < totals.kernel_seconds:
        # The two kinds of kernel together keep the device busy for longer than it takes to launch them.
        return max(Verdict.MEMORY, Verdict.COMPUTE, key=seconds.__getitem__)
    return longest if seconds[longest] else None
