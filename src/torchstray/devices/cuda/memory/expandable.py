"""The allocator under `PYTORCH_ALLOC_CONF=expandable_segments:True`."""

import os
import re

from torchstray.devices.cuda.memory.allocator import Block, CachingAllocator, Pool, round_up

_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
_SMALL_PAGE, _LARGE_PAGE = 2 * 2**20, 20 * 2**20


def is_expandable() -> bool:
    return any(re.search(r"expandable_segments\s*:\s*True", os.environ.get(name, "")) for name in _VARIABLES)


class ExpandableAllocator(CachingAllocator):
    """It maps pages where they are needed. The model is a best case: no page is left partly used."""

    def empty_cache(self) -> None:
        for pool in (self.small, self.large):
            spare = -self._shortfall(pool, 0)
            for statistics in (self.statistics, pool.statistics):
                statistics.reserved_bytes.decrease(spare)

    def _take(self, pool: Pool, size: int, beyond_limit: bool) -> Block | None:
        if (shortfall := self._shortfall(pool, size)) > 0:
            if not self._make_room(shortfall, beyond_limit):
                return None
            shortfall = self._shortfall(pool, size)  # Making room may have emptied the cache.
            for statistics in (self.statistics, pool.statistics):
                statistics.reserved_bytes.increase(shortfall)
        return Block(pool, 0, size)

    def _put_back(self, block: Block) -> None:
        """Its pages stay mapped."""

    def _shortfall(self, pool: Pool, size: int) -> int:
        """The bytes of the pages that are missing, if `size` more is to be held."""
        page = _SMALL_PAGE if pool is self.small else _LARGE_PAGE
        needed = round_up(pool.statistics.allocated_bytes.current + size, page)
        return needed - pool.statistics.reserved_bytes.current
