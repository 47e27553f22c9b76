"""The running totals of each line, which every part of the profiler adds to."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torchstray.analysis.stack import user_location
from torchstray.profiling.totals import NOTHING, Totals, TotalsByLine
from torchstray.report.finding import Location

_NOWHERE = Location("<unknown>", 0)


class _ThreadState(threading.local):
    withheld: list[Totals] | None = None


class LineCosts:
    def __init__(self) -> None:
        self._lines: TotalsByLine = {}
        self._lock = threading.RLock()
        self._thread = _ThreadState()

    def charge(self, totals: Totals) -> None:
        """Add to the totals of the user's line that is running."""
        if self._thread.withheld is not None:
            self._thread.withheld.append(totals)
        elif any(totals):
            line = user_location() or _NOWHERE
            with self._lock:
                self._lines[line] = self._lines.get(line, NOTHING).plus(totals)

    @contextmanager
    def withheld(self) -> Iterator[list[Totals]]:
        """Keep this thread's charges out of the totals, so that the caller can charge CUDA's instead."""
        charges: list[Totals] = []
        previous, self._thread.withheld = self._thread.withheld, charges
        try:
            yield charges
        finally:
            self._thread.withheld = previous

    def so_far(self) -> TotalsByLine:
        """A copy, which later charges do not change."""
        return self._lines.copy()
