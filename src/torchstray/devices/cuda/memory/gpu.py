"""The memory of one GPU: allocations that last as long as a `Pointer` to them does."""

import gc
import threading
from collections import deque
from collections.abc import Callable, Sequence

import torch

from torchstray.compat.autograd import running_node
from torchstray.compat.frames import caller_site
from torchstray.devices.cuda.memory.allocator import CachingAllocator, round_up, segment_for
from torchstray.devices.cuda.memory.expandable import ExpandableAllocator, is_expandable
from torchstray.devices.cuda.memory.history import Allocation, MemoryHistory
from torchstray.devices.events import OutOfMemory
from torchstray.devices.machine import Machine
from torchstray.report.finding import Location
from torchstray.report.memory import MemoryKind

_MOSTLY_FULL = 0.9


class Pointer:
    """The owner of an allocation, which is freed when the last reference to this is dropped."""

    __slots__ = ("allocation", "gpu", "requested")

    def __init__(self, gpu: "GpuMemory", allocation: Allocation | None, requested: int) -> None:
        self.gpu = gpu
        self.allocation = allocation
        """None for an empty tensor."""
        self.requested = requested

    def __del__(self) -> None:
        # The garbage collector may call this in the middle of an allocation, so `collect` frees it later.
        if self.allocation is not None:
            self.gpu.dropped.append(self.allocation)


class GpuMemory:
    def __init__(self, machine: Machine, device: torch.device) -> None:
        self.device = device
        self.card = machine.card
        self.allocator = CachingAllocator(self.card.usable_memory)
        self.history = MemoryHistory()
        self.fraction = 1.0
        self.failures = 0
        self.has_overflowed = False
        """Whether it ran out of memory, and the simulation went on as if there were more."""
        self.dropped: deque[Allocation] = deque()
        self.find_user_line: Callable[[], Location | None] = lambda: None
        self._machine = machine
        self._lock = threading.RLock()

    def set_fraction(self, fraction: float) -> None:
        self.fraction = fraction
        self.allocator.limit = min(int(fraction * self.card.total_memory), self.card.usable_memory)

    def allocate(self, size: int, kind: MemoryKind = MemoryKind.ACTIVATIONS) -> Pointer:
        """Raises `torch.OutOfMemoryError`, unless the simulation carries on after errors."""
        if not size:
            return Pointer(self, None, 0)
        with self._lock:
            self.collect()
            if not self.history.count and is_expandable():  # Programs often set it after their imports.
                self.allocator = ExpandableAllocator(self.allocator.limit)
            block = self.allocator.allocate(size, beyond_limit=self.has_overflowed)
            if block is None:
                # A real job may have collected its garbage by now, so garbage is no reason to fail.
                gc.collect()
                self.collect()
                block = self.allocator.allocate(size)
            if block is None:
                self.failures += 1
                self._machine.run_out_of_memory(OutOfMemory(self._error(size), self.device, size))
                self.has_overflowed = True
                return self.allocate(size, kind)
            allocation = Allocation(block, block.size, kind, self.history.count)
            allocation.site, allocation.user_line = caller_site(), self.find_user_line()
            allocation.in_backward = running_node() is not None
            self.history.add(allocation, self.allocator.statistics.reserved_bytes.current)
        return Pointer(self, allocation, size)

    def allocate_each(self, sizes: Sequence[int], temporaries: Sequence[int] = ()) -> list[Pointer]:
        """Pointers for `sizes`. The `temporaries` are allocated after them, and freed at once."""
        pointers = [self.allocate(size) for size in (*sizes, *temporaries)]
        return pointers[: len(sizes)]

    def has_room_for(self, size: int) -> bool:
        self.collect()
        return self.history.allocated + size <= _MOSTLY_FULL * self.allocator.limit

    def collect(self) -> None:
        """Free what has been dropped. Call it before reading `allocator` or `history`."""
        with self._lock:
            while self.dropped:
                allocation = self.dropped.popleft()
                self.history.remove(allocation)
                self.allocator.free(allocation.block)

    def change_kind(self, allocation: Allocation, kind: MemoryKind) -> None:
        with self._lock:
            self.history.change_kind(allocation, kind)

    def empty_cache(self) -> None:
        with self._lock:
            self.collect()
            self.allocator.empty_cache()

    @property
    def free_bytes(self) -> int:
        """As the driver reports them."""
        return max(self.card.usable_memory - self.allocator.statistics.reserved_bytes.current, 0)

    def _error(self, size: int) -> Exception:
        """In torch's words, since programs and libraries match them."""
        statistics = self.allocator.statistics
        allocated, reserved = statistics.allocated_bytes.current, statistics.reserved_bytes.current
        allowed = f"{_in_units(self.allocator.limit)} allowed; " if self.fraction < 1 else ""
        return torch.OutOfMemoryError(
            f"CUDA out of memory. Tried to allocate {_in_units(segment_for(round_up(size, 512)))}. "
            f"GPU {self.device.index} has a total capacity of {_in_units(self.card.total_memory)} of which "
            f"{_in_units(self.free_bytes)} is free. {allowed}Of the allocated memory {_in_units(allocated)} "
            f"is allocated by PyTorch, and {_in_units(reserved - allocated)} is reserved by PyTorch but "
            "unallocated."
        )


def _in_units(size: int) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size > scale:
            return f"{size / scale:.2f} {unit}"
    return f"{size} bytes"
