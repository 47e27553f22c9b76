import pytest

from torchstray.diagnose.memory.catching import is_search
from torchstray.report.finding import Location


@pytest.mark.parametrize(
    ("loop", "success", "failure", "expected"),
    [
        ("while True", "break", "size //= 2", True),
        ("for size in sizes", "best = size", "break", True),
        ("while low < high", "low = middle", "high = middle - 1", True),
        ("for batch in loader", "steps += 1", "continue", False),
        ("while steps < 1000", "steps += 1", "skipped += 1", False),
    ],
)
def test_a_search_is_told_from_a_loop_that_skips_batches(tmp_path, loop, success, failure, expected):
    file = tmp_path / "train.py"
    file.write_text(f"{loop}:\n try:\n  step()\n  {success}\n except torch.OutOfMemoryError:\n  {failure}\n")
    assert is_search(Location(str(file), 1)) is expected
