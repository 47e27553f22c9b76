"""What the rewritten code says of each loop and comparison. It passes them as plain tuples."""

from enum import StrEnum
from typing import NamedTuple

from torchstray.report.finding import Location


class LoopSite(NamedTuple):
    file: str
    line: int
    title: str
    """Its header: `for epoch in range(90)`."""
    is_whole: bool = False
    """A comment asks not to cut it."""
    is_counted: bool = False
    """It is a `while` loop, or one over a `range`."""
    counts_steps: bool = False
    """Its header names steps or frames, or nothing at all."""

    @property
    def location(self) -> Location:
        return Location(self.file, self.line)


class CounterKind(StrEnum):
    PROGRESS = "progress"
    """Steps, epochs, or the index of a loop."""
    TALLY = "tally"
    """Something else that the program adds to."""
    PATIENCE = "patience"
    """Epochs without improvement."""
    LIMIT = "limit"
    """Failures, or time that has passed. As with patience, a job need never reach the limit."""
    SIZE = "size"
    """The length of something, which may grow or just vary."""


class Improvement(NamedTuple):
    """What a comparison with the best result so far means."""

    answer: bool
    """The one that says that the result is better."""
    has_patience: bool
    """Whether the other one is counted, for early stopping."""


class ComparisonSite(NamedTuple):
    file: str
    line: int
    title: str
    operator: str
    """`<`, `==`, `in` and so on. `%==` and `%!=` compare a remainder."""
    left: tuple[str, str] | None
    """If this side may be a counter: a key that all tests of that variable share, and its `CounterKind`."""
    right: tuple[str, str] | None
    is_exit: bool
    """It decides whether a loop is left."""
    end_line: int
    """Where the statement ends that it is the test of."""
    improvement: tuple[bool, bool] | None = None

    @property
    def location(self) -> Location:
        return Location(self.file, self.line)
