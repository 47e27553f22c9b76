"""What each process of a run has on: the devices, the diagnosis, and whatever the options add."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from torchstray.compat.processes import at_process_end, on_death_of_child, torch_first_in_spawned_children
from torchstray.compat.rewriting import rewriting
from torchstray.device_names import DEVICES_WITH_CARDS, NATIVE
from torchstray.devices.cards import card_for
from torchstray.devices.simulation import Simulation
from torchstray.diagnose.containment import contained
from torchstray.diagnose.diagnosis import FullDiagnosis
from torchstray.diagnose.dispatch import Watch
from torchstray.diagnose.watches.leftovers import harmless_strays
from torchstray.postmortem import annotate
from torchstray.report.finding import Finding
from torchstray.running.child_processes import leave_if_over, options_in, stop_child
from torchstray.running.child_reporter import ChildReporter
from torchstray.running.coverage import CoveragePass
from torchstray.running.endings import SwallowedErrors
from torchstray.running.native import Hardware
from torchstray.running.options import RunOptions
from torchstray.running.process_tree import woken_by_signal
from torchstray.running.ranks import is_launched_rank, register_rank

if TYPE_CHECKING:
    from torchstray.running.memories import Memories
    from torchstray.running.profiles import Profiles


class Monitor(Watch):
    def __init__(self, options: RunOptions, stop: Callable[[], None] | None = None) -> None:
        """In the first process, `stop` is called at the step limit."""
        self.swallowed = SwallowedErrors()
        self.diagnosis = FullDiagnosis()
        self.profiles = _profiles_for(options, self.diagnosis)
        self.memories = _memories_for(options, self.diagnosis)
        self.devices = _devices_for(options, self.diagnosis)
        self.shortcuts = options.shortcuts() if options.shortcuts else None
        self._options = options
        self._stop = stop
        self._extras: list[Sequence[Finding]] = []
        self._open_extras = ExitStack()

    @contextmanager
    def installed(self, folder: Path, main_pid: int) -> Iterator[None]:
        """The processes of the run share `folder`, and `main_pid` is the process id of the first."""
        self._folder, self._main_pid = folder, main_pid
        with ExitStack() as stack:
            reporter = ChildReporter(
                self.devices,
                self.diagnosis,
                self._all_findings,
                self.explain,
                self.swallowed,
                self._options.steps,
            )
            if self.memories:
                self.diagnosis.dispatcher.add(self.memories.own, self.memories)
            self.diagnosis.dispatcher.add(*filter(None, [self.profiles]), reporter, self)
            if self.shortcuts:
                self.diagnosis.dispatcher.add(self.shortcuts.watch)
            stack.enter_context(self.devices)
            stack.enter_context(self.diagnosis.installed())
            if self.memories:
                self.memories.start(folder, main_pid)
            if self.profiles:
                self.profiles.start(folder, main_pid)
            reporter.start(folder, main_pid)
            stack.enter_context(on_death_of_child(reporter.note_death))
            stack.enter_context(self.swallowed.installed())
            if self._options.device != NATIVE:  # There, compiled code would pass its probes by.
                coverage = CoveragePass(folder, self._options.project)
                stack.enter_context(rewriting(coverage))
                if os.getpid() != main_pid:
                    coverage.note_earlier_imports()
            if self.shortcuts:
                stack.enter_context(self.shortcuts.installed())
            stack.enter_context(self._open_extras)
            self._extras = [self._open_extras.enter_context(extra()) for extra in self._options.extras]
            yield

    def close_extras(self) -> None:
        self._open_extras.close()

    def explain(self, error: BaseException) -> None:
        """Record the cause of an error that nothing caught."""
        self.diagnosis.finding_set.extend(annotate(error, self.diagnosis))
        if self.memories:
            self.memories.own.on_uncaught(error)
        if self.shortcuts:
            self.shortcuts.on_uncaught(error)

    def findings(self) -> list[Finding]:
        """Ask while the program's models are alive."""
        notes: list[Finding] = []
        with contained("listing harmless strays"):
            notes = [
                note for model in self.diagnosis.live_objects.models() for note in harmless_strays(model)
            ]
        asked_for: list[Finding] = self.profiles.findings() if self.profiles else []
        with contained("judging the memory"):
            asked_for += self.memories.own.findings() if self.memories else ()
        return [*self.diagnosis.findings(), *asked_for, *notes]

    def extra_findings(self) -> list[Finding]:
        return [finding for extra in self._extras for finding in extra]

    def _all_findings(self) -> list[Finding]:
        return [*self.extra_findings(), *self.findings()]

    def after_step(self, _optimizer: object) -> None:
        if self._options.steps and self.diagnosis.training.steps >= self._options.steps:
            if self._stop and os.getpid() == self._main_pid:
                self._stop()
            else:
                stop_child(self._folder, self._main_pid)


def join(folder: str, main_pid: int) -> ExitStack:
    """Take part in the run for the rest of a child process's life."""
    stack = ExitStack()
    if options := options_in(Path(folder)):
        if is_launched_rank():
            register_rank(Path(folder))
        stack.enter_context(Monitor(options).installed(Path(folder), main_pid))
        stack.enter_context(woken_by_signal(lambda: leave_if_over(Path(folder))))
        stack.enter_context(torch_first_in_spawned_children())
        at_process_end(stack.close)
    elif is_launched_rank():
        sys.exit("torchstray: the run that started this rank is over.")
    return stack


def _devices_for(options: RunOptions, diagnosis: FullDiagnosis) -> Simulation | Hardware:
    if options.device == NATIVE:
        return Hardware(diagnosis)
    return Simulation(
        options.device,
        gpus=options.gpus,
        card=card_for(options.gpu_model, options.gpu_memory),
        observers=diagnosis.observers,
        continue_on_mismatch=not options.strict,
        heeds_gpu_list=True,
    )


def _memories_for(options: RunOptions, diagnosis: FullDiagnosis) -> "Memories | None":
    if not (options.checks_memory or options.profile) or options.device not in DEVICES_WITH_CARDS:
        return None
    from torchstray.running.memories import Memories  # Other runs do not pay for its imports.

    return Memories(diagnosis, options.steps)


def _profiles_for(options: RunOptions, diagnosis: FullDiagnosis) -> "Profiles | None":
    if not options.profile:
        return None
    from torchstray.running.profiles import Profiles  # Other runs do not pay for its imports.

    return Profiles(diagnosis.live_objects, options.gpu_model)
