"""What a GPU's memory has held: at its peak, and over time."""

from dataclasses import dataclass

from torchstray.compat.frames import Site
from torchstray.devices.cuda.memory.allocator import Block
from torchstray.report.finding import Location
from torchstray.report.memory import MemoryKind

_MOST_SAMPLES = 512


@dataclass(eq=False, slots=True)
class Allocation:
    block: Block
    size: int
    """The block's size while it was in use. A freed block grows as it is merged."""
    kind: MemoryKind
    number: int
    """How many came before it on its GPU."""
    site: Site | None = None
    """The innermost line outside torch that made it."""
    user_line: Location | None = None
    in_backward: bool = False


@dataclass(slots=True)
class Sample:
    """The fullest moment among some consecutive allocations."""

    number: int
    by_kind: dict[MemoryKind, int]
    allocated: int
    reserved: int


class MemoryHistory:
    """An allocation's kind may be learnt late, as a weight's is, and then holds for its whole life."""

    def __init__(self) -> None:
        self.count = 0
        self.living: set[Allocation] = set()
        self.allocated = 0
        self.peak_allocated = 0
        self.peak_reserved = 0
        self.recent_peak = 0
        """The most allocated bytes since a reader last reset it."""
        self.samples: list[Sample] = []
        self._by_kind = dict.fromkeys(MemoryKind, 0)
        self._peak_number = -1
        self._freed_since_peak: list[Allocation] = []
        self._allocations_a_sample = 1

    def at_peak(self) -> list[Allocation]:
        """The allocations that were alive at the peak."""
        return [*(each for each in self.living if each.number <= self._peak_number), *self._freed_since_peak]

    def add(self, allocation: Allocation, reserved: int) -> None:
        self.count += 1
        self.living.add(allocation)
        self._by_kind[allocation.kind] += allocation.size
        self.allocated += allocation.size
        self.recent_peak = max(self.recent_peak, self.allocated)
        self.peak_reserved = max(self.peak_reserved, reserved)
        if self.allocated > self.peak_allocated:
            self.peak_allocated, self._peak_number = self.allocated, allocation.number
            self._freed_since_peak.clear()
        self._sample(allocation.number, reserved)

    def remove(self, allocation: Allocation) -> None:
        self.living.remove(allocation)
        self._by_kind[allocation.kind] -= allocation.size
        self.allocated -= allocation.size
        if allocation.number <= self._peak_number:
            self._freed_since_peak.append(allocation)

    def change_kind(self, allocation: Allocation, kind: MemoryKind) -> None:
        """For an allocation that is alive. The samples since it was made are corrected too."""
        totals = [self._by_kind]
        for sample in reversed(self.samples):
            if sample.number < allocation.number:
                break
            totals.append(sample.by_kind)
        for by_kind in totals:
            by_kind[allocation.kind] -= allocation.size
            by_kind[kind] += allocation.size
        allocation.kind = kind

    def _sample(self, number: int, reserved: int) -> None:
        samples, step = self.samples, self._allocations_a_sample
        if samples and samples[-1].number // step == number // step:
            if samples[-1].allocated >= self.allocated:
                return
            samples.pop()
        elif len(samples) == _MOST_SAMPLES:
            pairs = zip(samples[::2], samples[1::2], strict=True)
            samples[:] = [max(pair, key=lambda sample: sample.allocated) for pair in pairs]
            self._allocations_a_sample *= 2
        samples.append(Sample(number, self._by_kind.copy(), self.allocated, reserved))
