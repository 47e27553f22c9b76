"""What each process of a trial records, and how that reaches the process that asked for the trial."""

import pickle
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook

from torchstray.compat.processes import at_process_end, in_forked_children
from torchstray.compat.rewriting import rewriting
from torchstray.fixing.facts import Observations
from torchstray.fixing.probes import Probes
from torchstray.fixing.values import Summary, seeded, values_recorded
from torchstray.report.finding import Finding, Location
from torchstray.running.child_results import new_stem, write_atomically
from torchstray.running.ranks import own_rank

_SUFFIX = ".record"
_FIRST = "the first process"


@dataclass(frozen=True)
class ProcessRecord:
    """Of one process."""

    name: str | None
    """The same in every run. A worker has none, since which one gets which work is chance."""
    observations: Observations
    summaries: list[Summary]


@dataclass(frozen=True)
class Recording:
    """An extra of the run. Each process gets a pickled copy, and leaves its record in `folder`."""

    folder: Path
    watched: frozenset[Location]
    edited: frozenset[str]
    has_values: bool

    @contextmanager
    def __call__(self) -> Iterator[Sequence[Finding]]:
        probes = Probes(self.watched, self.edited)
        with ExitStack() as stack:
            stack.enter_context(seeded())
            stack.enter_context(rewriting(probes))
            summaries = stack.enter_context(values_recorded()) if self.has_values else []
            writer = _Writer(self, probes.observations, summaries)
            stack.enter_context(register_optimizer_step_post_hook(writer.after_step))
            stack.callback(writer.write)
            yield ()


class _Writer:
    def __init__(self, recording: Recording, observations: Observations, summaries: list[Summary]) -> None:
        self._recording, self._observations, self._summaries = recording, observations, summaries
        self._name: str | None = None
        with suppress(FileExistsError, FileNotFoundError):
            (recording.folder / "first").touch(exist_ok=False)
            self._name = _FIRST
        self._stem, self._steps = new_stem(recording.folder), 0
        in_forked_children(self, _Writer._begin_child)

    def _begin_child(self) -> None:
        self._name, self._stem = None, new_stem(self._recording.folder)
        at_process_end(self.write)

    def after_step(self, *_arguments: object) -> None:
        """A child may be ended without warning, and has forgotten its rank by the time that it exits."""
        self._steps += 1
        if self._name != _FIRST and self._steps.bit_count() == 1:
            self.write()

    def write(self) -> None:
        if self._name is None and (rank := own_rank()) is not None:
            self._name = f"rank {rank}"
        record = ProcessRecord(self._name, self._observations, self._summaries)
        write_atomically(self._stem.with_suffix(_SUFFIX), pickle.dumps(record))


def records_in(folder: Path) -> list[ProcessRecord]:
    return [pickle.loads(path.read_bytes()) for path in sorted(folder.glob(f"*{_SUFFIX}"))]
