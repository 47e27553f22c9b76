"""The tests that the simulator cannot judge: those that meet one of its limits, and those listed as known."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from torchstray.compat.patching import Patch, patched


@dataclass(frozen=True)
class KnownGap:
    pattern: str
    """A test's id, or that of its class, file or folder. `*` stands for any text."""
    reason: str

    @classmethod
    def parse(cls, line: str) -> Self:
        pattern, _, reason = line.partition(" # ")
        return cls(pattern.strip().rstrip("/"), reason.strip() or "listed in torchstray_gaps")

    def covers(self, test_id: str) -> bool:
        start = ".*".join(map(re.escape, self.pattern.split("*")))
        return re.match(rf"{start}($|/|::|\[)", test_id) is not None


def simulator_limit_in(error: BaseException | None) -> BaseException | None:
    """The `NotSimulatedError` that `error` is, or was raised from."""
    from torchstray.devices.errors import NotSimulatedError

    seen = set()
    while error is not None and id(error) not in seen and not isinstance(error, NotSimulatedError):
        seen.add(id(error))
        error = error.__cause__
    return error if isinstance(error, NotSimulatedError) else None


@contextmanager
def caught_limits_raised() -> Iterator[None]:
    """Raise a `NotSimulatedError` that the test itself caught, as `pytest.raises(Exception)` does.

    A library that catches one has another way to go, so that is left alone.
    """
    from torchstray.analysis.stack import is_installed
    from torchstray.devices.errors import NotSimulatedError

    made: list[BaseException] = []
    initialise = NotSimulatedError.__init__

    def record(error: NotSimulatedError, *args: object) -> None:
        initialise(error, *args)
        made.append(error)

    with patched([Patch(NotSimulatedError, "__init__", record, "Nothing tells of a catch.")]):
        yield
    for error in made:
        # A traceback starts where the error was caught. `assertRaises` removes it.
        if error.__traceback__ is None or not is_installed(error.__traceback__.tb_frame.f_code.co_filename):
            raise error
