"""A child process's part in a run: it keeps its result up to date, since it may be killed without warning."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

from torchstray.compat.processes import at_process_end, in_forked_children
from torchstray.devices.errors import NotSimulatedError
from torchstray.devices.events import Failure, Mismatch
from torchstray.devices.simulation import Simulation
from torchstray.diagnose.diagnosis import FullDiagnosis
from torchstray.diagnose.dispatch import Watch
from torchstray.diagnose.findings import FindingSet
from torchstray.report.finding import Finding
from torchstray.report.report import Report
from torchstray.running.child_results import ChildResult, new_stem
from torchstray.running.endings import SwallowedErrors, cause_of_death
from torchstray.running.native import Hardware
from torchstray.running.ranks import own_rank


class ChildReporter(Watch):
    """In the first process it sleeps, and wakes in each child that is forked from there."""

    def __init__(
        self,
        simulation: Simulation | Hardware,
        diagnosis: FullDiagnosis,
        collect: Callable[[], list[Finding]],
        explain: Callable[[BaseException], None],
        swallowed: SwallowedErrors,
        step_limit: int | None,
    ) -> None:
        self._simulation = simulation
        self._diagnosis = diagnosis
        self._collect = collect
        self._explain = explain
        self._swallowed = swallowed
        self._step_limit = step_limit or float("inf")
        self._stem: Path | None = None
        self._inherited = self._written = ChildResult(Report())
        self._collected: list[Finding] = []
        self._blamed: list[Finding] = []
        self._death: BaseException | None = None
        self._name = f"Rank {os.environ['RANK']}" if "RANK" in os.environ else "A child process"

    def start(self, folder: Path, main_pid: int) -> None:
        self._folder = folder
        self._is_installed = True
        in_forked_children(self, ChildReporter._begin)
        if os.getpid() != main_pid:
            self._begin()

    def close(self) -> None:
        self._is_installed = False

    def note_death(self, error: BaseException) -> None:
        self._death = error

    def on_failure(self, failure: Failure) -> None:
        self._write_new_findings()

    def on_mismatch(self, mismatch: Mismatch) -> None:
        self._write_new_findings()

    def _write_new_findings(self) -> None:
        # One mismatch can be repeated a million times.
        if (findings := list(self._diagnosis.finding_set)) != self._blamed:
            self._blamed = findings
            self._write()

    def _begin(self) -> None:
        if self._is_installed:
            self._stem, self._collected = new_stem(self._folder), []
            counts = self._diagnosis.training.steps, self._simulation.operations
            self._inherited = ChildResult(Report(), *counts)
            # Most workers add nothing to what they were forked with, and so leave no file.
            self._written = self._result()
            at_process_end(self._end)

    def after_step(self, _optimizer: object) -> None:
        if self._stem is None:
            return
        steps = self._diagnosis.training.steps
        if steps.bit_count() == 1 or steps >= self._step_limit:
            self._collected = self._collect()
        self._write()

    def _end(self) -> None:
        # A forked worker that never used the device has nothing to add about its parent's models.
        if self._simulation.operations > self._inherited.operations and not self._written.reached_steps:
            self._collected = self._collect()
        if error := _fatal_error(self._death):
            self._explain(error)
        self._write(error)

    def _write(self, error: BaseException | None = None) -> None:
        if self._stem is None:
            return
        if (result := self._result(error)) != self._written:
            result.write(self._stem)
            self._written = result

    def _result(self, error: BaseException | None = None) -> ChildResult:
        if (rank := own_rank()) is not None:
            self._name = f"Rank {rank}"
        steps = self._diagnosis.training.steps
        findings = tuple(FindingSet([*self._collected, *self._diagnosis.finding_set]))
        failures = (*self._swallowed.caveats, *([cause_of_death(self._name, error)] if error else []))
        return ChildResult(
            Report(findings, caveats=(*self._simulation.caveats, *failures), complete=not failures),
            steps - self._inherited.steps,
            self._simulation.operations - self._inherited.operations,
            reached_steps=steps >= self._step_limit,
            was_not_simulated=isinstance(error, NotSimulatedError),
            pid=os.getpid(),
        )


def _fatal_error(death: BaseException | None) -> BaseException | None:
    """What is ending this process. `mp.spawn` catches it, and exits while it handles it."""
    error = death or sys.exception() or getattr(sys, "last_value", None)
    if isinstance(error, SystemExit):
        error = error.__context__ if error.code else None
    return error if isinstance(error, Exception) else None
