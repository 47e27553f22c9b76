"""The check of memory in a run of several processes. Each tracks its own, and the report has them all."""

import os
import pickle
from pathlib import Path

from torchstray.compat.processes import at_process_end, in_forked_children
from torchstray.devices import machine as machines
from torchstray.diagnose.diagnosis import FullDiagnosis
from torchstray.diagnose.dispatch import Watch
from torchstray.diagnose.memory import MemoryWatch
from torchstray.report.memory import DeviceMemory
from torchstray.report.memory_wording import fullest
from torchstray.running.child_results import new_stem, write_atomically

_SUFFIX = ".memory"


class Memories(Watch):
    def __init__(self, diagnosis: FullDiagnosis, step_limit: int | None) -> None:
        self.own = MemoryWatch(diagnosis.live_objects)
        self._training = diagnosis.training
        self._step_limit = step_limit or float("inf")
        self._stem: Path | None = None

    def start(self, folder: Path, main_pid: int) -> None:
        """Inside the simulation. A child writes as it trains, since it may be killed without warning."""
        assert machines.running is not None
        self._folder = folder
        self.own.start(machines.running)
        in_forked_children(self, Memories._begin)
        if os.getpid() != main_pid:
            self._begin()

    def after_step(self, _optimizer: object) -> None:
        is_last = self._training.steps >= self._step_limit
        if is_last:
            self.own.before_stop()
        if is_last or self._training.steps.bit_count() == 1:
            self._write()

    def of_all_processes(self) -> tuple[DeviceMemory, ...]:
        """For a GPU that several processes used, that of the one which needed most."""
        written = (pickle.loads(path.read_bytes()) for path in sorted(self._folder.glob(f"*{_SUFFIX}")))
        by_device: dict[str, list[DeviceMemory]] = {}
        for memory in (each for memories in (self.own.summaries(), *written) for each in memories):
            by_device.setdefault(memory.device, []).append(memory)
        in_order = sorted(by_device, key=lambda name: int(name.partition(":")[2]))
        return tuple(fullest(by_device[device]) for device in in_order)

    def _begin(self) -> None:
        self._stem = new_stem(self._folder)
        at_process_end(self._write)

    def _write(self) -> None:
        if self._stem is not None and (summaries := self.own.summaries()):
            write_atomically(self._stem.with_suffix(_SUFFIX), pickle.dumps(summaries))
