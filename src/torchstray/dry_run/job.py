"""What a dry run was asked to do, and what one launch of it is to do differently."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from torchstray.device_names import DEFAULT_DEVICE, DEFAULT_GPU_MODEL
from torchstray.report.finding import Location

if TYPE_CHECKING:
    from torchstray.running.options import Extra

SECONDS_FOR_A_WHOLE_LOOP = 60.0
"""How long a retry may spend on a loop in order not to cut it."""


class UnusableJobError(Exception):
    """There is nothing of that name to run, or the user's files cannot be protected from it."""


@dataclass(frozen=True)
class Job:
    target: str
    """A script's or a notebook's path, or a module's name."""
    args: tuple[str, ...] = ()
    is_module: bool = False
    device: str = DEFAULT_DEVICE
    gpus: int = 1
    strict: bool = False
    profile: bool = False
    gpu_model: str = DEFAULT_GPU_MODEL
    gpu_memory: int | None = None
    whole: tuple[Location, ...] = ()
    """Loops that must not be cut. Line 0 stands for every loop of its file."""
    extras: tuple["Extra", ...] = ()


@dataclass(frozen=True)
class Plan:
    """The shortcuts that one launch must do without."""

    patient_loops: frozenset[Location] = frozenset()
    """Run these whole if that takes no more than a minute, and otherwise for longer than usual."""
    unforced: frozenset[Location] = frozenset()
    """Leave the comparisons on these lines to the program."""
    resumed_loops: frozenset[Location] = frozenset()
    """An earlier launch skipped to the end of these, so its checkpoint may leave them nothing to do."""
    rank: int = 0
    """The one to play, of a job that has several. Any but the first goes only as far as its first step."""


@dataclass(frozen=True)
class Order:
    """All that a launch is told."""

    job: Job
    folder: Path
    """Where it leaves its journal."""
    plan: Plan = field(default_factory=Plan)
