from hypothesis import given, settings
from hypothesis import strategies as st

from torchstray.devices.cuda.memory.allocator import CachingAllocator
from torchstray.devices.cuda.memory.expandable import ExpandableAllocator

MIB = 2**20


def mebibytes(allocator):
    statistics = allocator.statistics
    return statistics.allocated_bytes.current / MIB, statistics.reserved_bytes.current / MIB


def test_each_size_has_its_segment():
    for size, expected in {1: 2, MIB: 2, MIB + 1: 20, 10 * MIB - 512: 20, 10 * MIB: 10, 11 * MIB: 12}.items():
        allocator = CachingAllocator(2**30)
        allocator.allocate(size)
        assert mebibytes(allocator)[1] == expected


def test_a_large_block_is_split_only_if_over_a_mebibyte_is_left():
    allocator = CachingAllocator(2**30)
    assert [allocator.allocate(size * MIB).size // MIB for size in (19, 2, 17)] == [20, 2, 18]


def test_the_smallest_free_block_that_fits_is_taken():
    allocator = CachingAllocator(2**30)
    blocks = [allocator.allocate(size * MIB) for size in (60, 30, 12)]
    for block in blocks:
        allocator.free(block)
    assert allocator.allocate(20 * MIB).address == blocks[1].address


def test_the_cache_is_emptied_to_make_room():
    allocator = CachingAllocator(100 * MIB)
    allocator.free(allocator.allocate(60 * MIB))
    assert allocator.allocate(80 * MIB)
    assert (mebibytes(allocator), allocator.retries) == ((80, 80), 1)


def fill_with_gaps(allocator):
    allocator.free(allocator.allocate(100 * MIB))
    first, _, third = (allocator.allocate(size * MIB) for size in (40, 20, 40))
    allocator.free(first)
    allocator.free(third)
    return allocator


def test_gaps_can_fail_a_request_that_the_free_memory_would_cover():
    allocator = fill_with_gaps(CachingAllocator(100 * MIB))
    assert allocator.allocate(60 * MIB) is None
    assert allocator.allocate(60 * MIB, beyond_limit=True)
    assert mebibytes(allocator) == (80, 160)


def test_expandable_segments_leave_no_gaps():
    allocator = fill_with_gaps(ExpandableAllocator(100 * MIB))
    assert allocator.allocate(60 * MIB)
    allocator.empty_cache()
    assert mebibytes(allocator) == (80, 80)
    assert allocator.allocate(30 * MIB) is None


@settings(max_examples=40, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 30 * MIB), st.booleans()), max_size=40))
def test_blocks_never_overlap_and_all_comes_back(requests):
    allocator, held = CachingAllocator(2**40), []
    for size, frees_one in requests:
        held.append(allocator.allocate(size))
        if frees_one:
            allocator.free(held.pop(size % len(held)))
        edges = [
            edge for b in sorted(held, key=lambda b: b.address) for edge in (b.address, b.address + b.size)
        ]
        assert edges == sorted(edges)
    for block in held:
        allocator.free(block)
    allocator.empty_cache()
    assert mebibytes(allocator) == (0, 0)
