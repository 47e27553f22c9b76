"""`--profile` in a run of several processes. Each profiles itself, and the report shows one of them."""

import os
import pickle
from dataclasses import replace
from pathlib import Path

from torchstray.compat.processes import at_process_end, in_forked_children
from torchstray.devices import machine as machines
from torchstray.diagnose.dispatch import Watch
from torchstray.diagnose.watches.live_objects import LiveObjects
from torchstray.profiling import Profiler
from torchstray.report.finding import Finding
from torchstray.report.profile import Profile
from torchstray.running.child_results import new_stem, write_atomically
from torchstray.running.ranks import own_rank

_SUFFIX = ".profile"


class Profiles(Watch):
    def __init__(self, live_objects: LiveObjects, gpu_model: str) -> None:
        self._live_objects = live_objects
        self._gpu_model = gpu_model
        self._stem: Path | None = None
        self._rank: int | None = None

    def start(self, folder: Path, main_pid: int) -> None:
        """Inside the simulation. A child writes after each step, since it may be killed without warning."""
        assert machines.running is not None
        self._folder = folder
        self._profiler = Profiler(machines.running, self._live_objects, self._gpu_model)
        self._profiler.start()
        in_forked_children(self, Profiles._begin)
        if os.getpid() != main_pid:
            self._begin()

    def after_step(self, _optimizer: object) -> None:
        self._profiler.count_optimizer_step()
        self._write()

    def findings(self) -> list[Finding]:
        return self._profiler.findings()

    def chosen(self, *, has_children: bool) -> Profile:
        """That of the process which took most steps, and of equals the lowest rank."""
        self._note_rank()
        written = (pickle.loads(path.read_bytes()) for path in self._folder.glob(f"*{_SUFFIX}"))
        candidates: list[tuple[Profile, int | None]] = [(self._profiler.profile(), self._rank), *written]
        profile, rank = max(
            candidates, key=lambda pair: (bool(pair[0].verdict), pair[0].steps, -(pair[1] or 0))
        )
        if not has_children:
            return profile
        own = "the first process" if profile is candidates[0][0] else "one child process"
        whose = own if rank is None else f"rank {rank}"
        return replace(
            profile, scope=f"The profile is of {whose} alone, and leaves out traffic between processes."
        )

    def _begin(self) -> None:
        self._stem = new_stem(self._folder)
        at_process_end(self._write)

    def _note_rank(self) -> None:
        """It is kept, since a process group is often destroyed before its process ends."""
        if (rank := own_rank()) is not None:
            self._rank = rank

    def _write(self) -> None:
        self._note_rank()
        if self._stem is not None:
            write_atomically(
                self._stem.with_suffix(_SUFFIX), pickle.dumps((self._profiler.profile(), self._rank))
            )
