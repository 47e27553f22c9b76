"""A model of torch's caching allocator for one GPU and one stream. It hands out addresses, and no memory.

Blocks are cut from segments. A freed block is merged with its free neighbours and kept for a later request,
and a segment goes back to the driver only when the cache is emptied.
"""

from bisect import bisect_left, insort
from dataclasses import dataclass

_MIB = 2**20
_SMALLEST_BLOCK = 512
_LARGEST_SMALL_BLOCK = _MIB
_SMALL_SEGMENT = 2 * _MIB
_MEDIUM_SEGMENT = 20 * _MIB
_LARGEST_MEDIUM_BLOCK = 10 * _MIB - 1


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


@dataclass(slots=True)
class Statistic:
    """One entry of `torch.cuda.memory_stats`, under its names."""

    current: int = 0
    peak: int = 0
    allocated: int = 0
    freed: int = 0

    def increase(self, amount: int) -> None:
        self.current += amount
        self.allocated += amount
        self.peak = max(self.peak, self.current)

    def decrease(self, amount: int) -> None:
        self.current -= amount
        self.freed += amount


class Statistics:
    """Of one pool, or of both."""

    def __init__(self) -> None:
        self.allocation, self.allocated_bytes, self.requested_bytes = Statistic(), Statistic(), Statistic()
        self.segment, self.reserved_bytes = Statistic(), Statistic()


@dataclass(eq=False, slots=True)
class Block:
    pool: "Pool"
    address: int
    size: int
    requested: int = 0
    """The bytes that were asked for, or 0 while it is free."""
    previous: "Block | None" = None
    next: "Block | None" = None
    """Its neighbours in the segment."""

    @property
    def is_whole_segment(self) -> bool:
        return self.previous is None and self.next is None


class Pool:
    """The free blocks of small requests, or of large ones."""

    def __init__(self, least_remainder: int) -> None:
        self.least_remainder = least_remainder
        """A block is split only if this much is left over."""
        self.statistics = Statistics()
        self.free: list[tuple[int, int, Block]] = []

    def add(self, block: Block) -> None:
        insort(self.free, (block.size, block.address, block))

    def remove(self, block: Block) -> None:
        del self.free[bisect_left(self.free, (block.size, block.address))]

    def take_best_fit(self, size: int) -> Block | None:
        index = bisect_left(self.free, (size,))
        return self.free.pop(index)[2] if index < len(self.free) else None


class CachingAllocator:
    """Not safe for threads.

    >>> allocator = CachingAllocator(limit=2**30)
    >>> allocator.free(allocator.allocate(1000))
    >>> allocator.statistics.allocated_bytes.peak, allocator.statistics.reserved_bytes.current
    (1024, 2097152)
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        """The most that it may reserve."""
        self.statistics = Statistics()
        self.small, self.large = Pool(_SMALLEST_BLOCK), Pool(_LARGEST_SMALL_BLOCK + 1)
        self.retries = 0
        """How often it had to empty its cache to make room."""
        self._next_address = 0

    def allocate(self, requested: int, *, beyond_limit: bool = False) -> Block | None:
        """A block of at least `requested` bytes, or None if there is no room."""
        size = round_up(requested, _SMALLEST_BLOCK)
        pool = self.small if size <= _LARGEST_SMALL_BLOCK else self.large
        block = self._take(pool, size, beyond_limit)
        if block is None:
            return None
        block.requested = requested
        for statistics in (self.statistics, pool.statistics):
            statistics.allocation.increase(1)
            statistics.allocated_bytes.increase(block.size)
            statistics.requested_bytes.increase(requested)
        return block

    def free(self, block: Block) -> None:
        pool = block.pool
        for statistics in (self.statistics, pool.statistics):
            statistics.allocation.decrease(1)
            statistics.allocated_bytes.decrease(block.size)
            statistics.requested_bytes.decrease(block.requested)
        block.requested = 0
        self._put_back(block)

    def empty_cache(self) -> None:
        """Give back each segment that is wholly free."""
        for pool in (self.small, self.large):
            for block in [block for _, _, block in pool.free if block.is_whole_segment]:
                pool.remove(block)
                for statistics in (self.statistics, pool.statistics):
                    statistics.segment.decrease(1)
                    statistics.reserved_bytes.decrease(block.size)

    def _take(self, pool: Pool, size: int, beyond_limit: bool) -> Block | None:
        block = pool.take_best_fit(size) or self._grow(pool, size, beyond_limit)
        if block is not None and block.size - size >= pool.least_remainder:
            pool.add(_split(block, size))
        return block

    def _put_back(self, block: Block) -> None:
        pool = block.pool
        if block.next is not None and not block.next.requested:
            pool.remove(block.next)
            _merge(block, block.next)
        if (previous := block.previous) is not None and not previous.requested:
            pool.remove(previous)
            _merge(previous, block)
            block = previous
        pool.add(block)

    def _make_room(self, size: int, beyond_limit: bool) -> bool:
        """Whether it may reserve `size` more, if need be after emptying its cache."""
        reserved = self.statistics.reserved_bytes
        if reserved.current + size > self.limit:
            self.retries += 1
            self.empty_cache()
        return beyond_limit or reserved.current + size <= self.limit

    def _grow(self, pool: Pool, size: int, beyond_limit: bool) -> Block | None:
        segment = segment_for(size)
        if not self._make_room(segment, beyond_limit):
            return None
        for statistics in (self.statistics, pool.statistics):
            statistics.segment.increase(1)
            statistics.reserved_bytes.increase(segment)
        self._next_address += segment
        return Block(pool, self._next_address - segment, segment)


def segment_for(size: int) -> int:
    """The bytes that are asked of the driver, for a block that the cache has no room for."""
    if size <= _LARGEST_SMALL_BLOCK:
        return _SMALL_SEGMENT
    return _MEDIUM_SEGMENT if size <= _LARGEST_MEDIUM_BLOCK else round_up(size, _SMALL_SEGMENT)


def _split(block: Block, size: int) -> Block:
    """Cut `block` down to `size`, and give the rest."""
    rest = Block(block.pool, block.address + size, block.size - size, previous=block, next=block.next)
    if block.next is not None:
        block.next.previous = rest
    block.size, block.next = size, rest
    return rest


def _merge(first: Block, second: Block) -> None:
    first.size += second.size
    first.next = second.next
    if second.next is not None:
        second.next.previous = first
