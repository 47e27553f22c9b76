"""Which rank a simulation plays."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Role:
    rank: int = 0
    sent: Path | None = None
    """A file in which rank 0 keeps the objects that it broadcasts, for a rank that is played after it."""
    on_other_ranks: Callable[[], None] = lambda: None
    """Called when the program joins a group of several ranks."""
