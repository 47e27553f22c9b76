"""The simulator's own errors. Everything else that it raises is what the real device raises."""

from typing import Self


class NotSimulatedError(RuntimeError):
    """The program needs something that only real hardware can do. It is no fault of the program."""

    @classmethod
    def for_lack_of(cls, what: str, way_around: str = "") -> Self:
        limit = f"torchstray cannot simulate {what}. This is a limit of the simulation, not a fault of yours."
        return cls(f"{limit} {way_around}".rstrip())
