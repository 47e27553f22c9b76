"""What the processes of a launch tell the one that launched them. Each entry is written as it happens."""

import io
import pickle
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import TypeVar

from torchstray.compat.logs import append_to_log
from torchstray.report.finding import Location
from torchstray.report.report import Report

_Entry = TypeVar("_Entry")


@dataclass(frozen=True)
class Cut:
    """One execution of a loop, written when it is cut and again when it is over."""

    location: Location
    title: str
    is_training: bool
    ran: int
    total: int | None
    seconds_each: float
    is_over: bool


@dataclass(frozen=True)
class Forced:
    """A comparison that was given another answer than the program's own."""

    location: Location
    title: str
    end_line: int
    """Of the statement that it is the test of."""


@dataclass(frozen=True)
class Failure:
    """An exception that ended a process."""

    summary: str
    location: Location | None
    stack: tuple[Location, ...]
    names_sizes: bool
    """Whether its message gives the sizes that did not match."""
    may_follow_cut: bool
    """Whether it is of a kind that missing iterations, or a branch taken early, can cause."""
    stand_in_read: Location | None
    """A line that read a stand-in value which may have caused it."""
    is_deliberate: bool
    """The program's own `raise`, `assert` or `exit`."""
    checks_numbers: bool
    """Whether a number was out of its range, on a line that takes no length or size."""


class Reached(Enum):
    TRAINING = auto()
    EVALUATION = auto()
    INFERENCE = auto()
    """Some model was called without gradients. In a job that does not train, that is its evaluation."""
    SAVE = auto()
    LOAD = auto()
    OTHER_RANKS = auto()
    LIBRARY_SEARCH = auto()
    """A library looked for the last checkpoint, because the program asked to resume from it."""


@dataclass(frozen=True)
class Ended:
    report: Report
    status: int


@dataclass(frozen=True)
class Refused:
    """The program could not be started."""

    reason: str


class Journal:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "journal"
        self._written: set[object] = set()

    def add(self, entry: object) -> None:
        append_to_log(self._path, pickle.dumps(entry))

    def add_once(self, entry: object) -> None:
        if entry not in self._written:
            self._written.add(entry)
            self.add(entry)

    def entries(self, kind: type[_Entry]) -> list[_Entry]:
        """Those of one kind, oldest first."""
        entries = []
        with suppress(FileNotFoundError, EOFError, pickle.UnpicklingError):  # A writer may have been killed.
            stream = io.BytesIO(self._path.read_bytes())
            while True:
                entries.append(pickle.load(stream))
        return [entry for entry in entries if isinstance(entry, kind)]
