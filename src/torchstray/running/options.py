"""What a run was asked to do. Each child process gets a pickled copy."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from torchstray.device_names import DEFAULT_GPU_MODEL
from torchstray.diagnose.dispatch import Watch
from torchstray.report.finding import Finding

Extra = Callable[[], AbstractContextManager[Sequence[Finding]]]
"""Something more to have on in each process while the program runs. What it gives is read at the end."""


class Shortcuts(Protocol):
    """What a dry run adds to each process."""

    watch: Watch

    def installed(self) -> AbstractContextManager[None]:
        """Entered inside the simulation, before the program starts."""

    def on_uncaught(self, error: BaseException) -> None:
        """Called with what ends the process."""

    def progress(self) -> str:
        """Goes on the end of the status line."""


@dataclass(frozen=True)
class RunOptions:
    device: str = "cuda"
    gpus: int = 1
    strict: bool = False
    """Stop at the first mismatch, as the real device does."""
    steps: int | None = None
    extras: tuple[Extra, ...] = ()
    gpu_model: str = DEFAULT_GPU_MODEL
    gpu_memory: int | None = None
    """In bytes, if it is not the card's own."""
    checks_memory: bool = False
    """Like `profile`, which includes it, only for a simulated CUDA device."""
    profile: bool = False
    shortcuts: Callable[[], Shortcuts] | None = None
    project: tuple[str, ...] = ()
    """The folders that hold the user's own code. The run fills this in."""
