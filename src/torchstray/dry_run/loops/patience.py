"""When to cut a loop. That depends on what its iterations do, and on how long the rest would take."""

from dataclasses import dataclass
from enum import StrEnum

from torchstray.dry_run.job import SECONDS_FOR_A_WHOLE_LOOP


class Work(StrEnum):
    """What a loop's iterations do."""

    TRAINING = "training"
    INFERENCE = "inference"
    """They call the same model again and again, with no backward pass."""
    INSIDE_MODEL = "inside a model"
    """As above, in a `forward`: a recurrence, or a sampler."""
    LOADING = "loading"
    """They take batches from a DataLoader, and call no model."""
    ARITHMETIC = "arithmetic"
    """They use the device, and call no model."""
    WAITING = "waiting"
    """They do none of this, but count steps up to a threshold, as when a replay buffer is filled."""


@dataclass(frozen=True)
class Patience:
    whole: float
    """A loop that will end within so many seconds is not cut."""
    least: float
    """Otherwise it is cut after so many."""

    iterations: int = 2
    """But not before so many."""

    def is_spent(self, iterations: int, seconds: float, seconds_left: float | None) -> bool:
        if iterations < self.iterations:
            return False
        if seconds_left is None:
            return seconds >= max(self.least, self.whole / 3)
        return seconds >= self.least and seconds + seconds_left > self.whole


_PATIENCE = {
    Work.TRAINING: Patience(1.0, 0.5),
    Work.INFERENCE: Patience(3.0, 0.5),  # Its results are often joined with all the labels.
    Work.INSIDE_MODEL: Patience(20.0, 1.0),
    Work.LOADING: Patience(5.0, 0.5),
    Work.ARITHMETIC: Patience(20.0, 2.0),
    Work.WAITING: Patience(10.0, 3.0),
}
_AFTER_A_CUT = Patience(0.2, 0.1)
_AFTER_A_FAILURE = Patience(1.5 * SECONDS_FOR_A_WHOLE_LOOP, 5.0, iterations=4)
_SECONDS_FOR_TWO_STEPS = 6.0

ITERATIONS_FOR_A_LEAK = 6
ITERATIONS_FOR_A_SEARCH = 64
MOST_ACCUMULATED = 128
"""How many batches may make up one optimizer step."""


def patience_for(work: Work, *, was_cut: bool, is_suspected: bool) -> Patience:
    """`was_cut` is about an earlier execution of the loop, and `is_suspected` about an earlier launch."""
    if is_suspected:
        return _AFTER_A_FAILURE
    return _AFTER_A_CUT if was_cut else _PATIENCE[work]


def waits_for_steps(seconds: float, iterations: int) -> bool:
    """Two optimizer steps show the job's true memory, and how fast its step counter moves."""
    return seconds < _SECONDS_FOR_TWO_STEPS and iterations <= 2 * MOST_ACCUMULATED
