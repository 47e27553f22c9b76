"""The running totals of each line, which every part of the profiler adds to."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torchstray.analysis.stack import user_location
from torchstray.profiling.totals import NOTHING, Totals, TotalsByLine
from torchstray.report.finding import Location

_NOWHERE = Location("<unknown>", 0)


class _ThreadState(threading.local):
    held: list[Totals] | None = None


class LineCosts:
    def __init__(self) -> None:
        self._lines: TotalsByLine = {}
        self._lock = threading.RLock()
        self._thread = _ThreadState()

    def charge(self, totals: Totals) -> None:
        """To the line of the user's that is running."""
        if self._thread.held is not None:
            self._thread.held.append(totals)
        elif any(totals):
            line = user_location() or _NOWHERE
            with self._lock:
                self._lines[line] = self._lines.get(line, NOTHING).plus(totals)

    @contextmanager
    def held(self) -> Iterator[list[Totals]]:
        """Keep this thread's charges out of the totals, so that the caller can charge CUDA's instead."""
        charges: list[Totals] = []
        previous, self._thread.held = self._thread.held, charges
        try:
            yield charges
        finally:
            self._thread.held = previous

    def so_far(self) -> TotalsByLine:
        """The totals so far."""
        return self._lines.copy()
