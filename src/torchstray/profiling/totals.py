"""What some of a program's work amounts to."""

import operator
from typing import NamedTuple

from torchstray.report.finding import Location
from torchstray.report.profile import Counts


class Totals(NamedTuple):
    """The counts, and the estimates that have to be made one kernel or one copy at a time."""

    to_device: float = 0
    to_host: float = 0
    bytes: float = 0
    syncs: float = 0
    ops: float = 0
    flops: float = 0

    fusible_ops: float = 0
    """Those that an optimizer would not launch with `fused=True`."""
    copy_seconds: float = 0
    pinning_saves: float = 0
    """The seconds of copying that pinned memory would save."""
    compute_seconds: float = 0
    """Of the kernels that arithmetic limits."""
    memory_seconds: float = 0
    """Of the kernels that the speed of memory limits."""
    elementwise_seconds: float = 0
    """Of the kernels that multiply no matrices, which a compiler can fuse."""
    batch_seconds: float = 0
    """The part of the kernels' time that grows with the batch."""
    halving_saves: float = 0
    """The seconds of the kernels' time that 16-bit floats would save."""
    half_flops: float = 0
    """Those that are in 16 bits already."""

    @property
    def counts(self) -> Counts:
        return Counts(self.to_device, self.to_host, self.bytes, self.syncs, self.ops, self.flops)

    @property
    def kernel_seconds(self) -> float:
        return self.compute_seconds + self.memory_seconds

    def plus(self, other: "Totals") -> "Totals":
        return Totals(*map(operator.add, self, other))

    def minus(self, other: "Totals") -> "Totals":
        return Totals(*map(operator.sub, self, other))

    def times(self, factor: int) -> "Totals":
        return Totals(*(value * factor for value in self))

    def per(self, steps: int) -> "Totals":
        return Totals(*(value / steps for value in self))


NOTHING = Totals()

TotalsByLine = dict[Location, Totals]
"""The totals of each line."""


def total_of(by_line: TotalsByLine) -> Totals:
    return Totals(*map(sum, zip(*by_line.values(), strict=True)))
