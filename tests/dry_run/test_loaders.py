"""DataLoaders skip to their last batch, at a cost that does not depend on their size."""

import pytest

NUMBERS = """
        class Numbers(Dataset):
            fetched = 0
            def __len__(self):
                return 10**9 + 3
            def __getitem__(self, index):
                Numbers.fetched += 1
                return index
"""


@pytest.mark.parametrize(
    "options",
    [
        "10",
        "10, shuffle=True",
        "10, sampler=DistributedSampler(Numbers(), 1, 0)",
        "10, shuffle=True, num_workers=2, persistent_workers=True",
    ],
)
def test_the_last_batch_is_ragged_and_has_its_number(shortened, options):
    result = shortened(f"""{NUMBERS}
        loader = DataLoader(Numbers(), {options})
        for epoch in range(2):
            for i, batch in enumerate(loader):
                train()
                seen.append([i, len(set(batch.tolist()))])
        assert Numbers.fetched < 50
    """)
    assert result.seen == [[0, 10], [1, 10], [10**8, 3]] * 2


def test_a_wrapper_that_fetches_ahead_still_gives_the_last_batch(shortened):
    result = shortened(f"""{NUMBERS}
        loader = DataLoader(Numbers(), 10)
        for i, (batch, _) in enumerate(itertools.pairwise(itertools.chain(loader, [None]))):
            train()
            seen.append([i, batch[-1].item()])
    """)
    assert result.seen == [[0, 9], [1, 19], [2, 29], [10**8, 10**9 + 2]]


def test_a_loop_that_calls_next_meets_the_end_of_its_loader(shortened):
    result = shortened("""
        loader = DataLoader(range(1003), 10)
        batches = iter(loader)
        for step in range(100_000):
            try:
                seen.append(len(next(batches)))
            except StopIteration:
                batches = iter(loader)
                seen.append("again")
            train()
    """)
    assert result.seen == [10, 10, 3, "again"]


def test_a_loader_that_lasts_for_the_whole_loop_does_not_run_out(shortened):
    result = shortened("""
        batches = iter(DataLoader(range(5000), 1))
        for step in range(1000):
            seen.append(next(batches).item())
            train()
    """)
    assert result.seen == [0, 1, 998, 999]


def test_a_loader_is_cut_outside_any_loop_statement(shortened):
    result = shortened(f"""{NUMBERS}
        seen += map(lambda batch: (infer(), len(batch))[1], DataLoader(Numbers(), 10))
    """)
    assert result.seen == [10, 10, 3]


def test_an_endless_stream_is_left(shortened):
    result = shortened("""
        class Stream(IterableDataset):
            def __iter__(self):
                return itertools.count()
        for batch in DataLoader(Stream(), 2):
            train()
            seen.append(batch[0].item())
    """)
    assert (result.seen, result.cuts) == ([0, 2, 4], {5: (3, None)})


def test_a_loader_that_starts_again_goes_on_to_the_last_step(shortened):
    result = shortened("""
        def forever():
            while True:
                yield from DataLoader(range(1003), 10)
        for step, batch in enumerate(forever()):
            train()
            seen.append([step, len(batch)])
            if step == 50_000:
                break
    """)
    assert [100, 3] in result.seen
    assert result.seen[-1][0] == 50_000
