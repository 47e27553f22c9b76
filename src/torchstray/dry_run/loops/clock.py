"""The time that counts against a loop. A busy machine should not make it be cut sooner."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic, thread_time

_SHARE_OF_WAITING = 0.1
"""So that a loop which sleeps, or waits for an environment in another process, is cut in the end."""


class Clock:
    def __init__(self) -> None:
        self._waited = 0.0

    def now(self) -> float:
        return thread_time() + self._waited + _SHARE_OF_WAITING * monotonic()

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Waiting for a worker or the disk counts in full."""
        start = monotonic() - thread_time()
        try:
            yield
        finally:
            self._waited += (1 - _SHARE_OF_WAITING) * (monotonic() - thread_time() - start)
