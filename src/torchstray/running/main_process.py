"""The first process of a run. It executes the program, and makes one report for all the processes."""

import os
from dataclasses import dataclass, replace
from types import ModuleType

from torchstray.device_names import NATIVE, span_of
from torchstray.diagnose.findings import FindingSet, finding_at
from torchstray.postmortem import annotate
from torchstray.report.finding import Finding, Severity
from torchstray.report.profile import Profile
from torchstray.report.profile_wording import overflows
from torchstray.report.report import Report
from torchstray.report.wording import counted
from torchstray.rules import Rule
from torchstray.running.child_processes import ChildProcesses
from torchstray.running.endings import Ending, end_with, wait_for_threads
from torchstray.running.monitor import Monitor, join
from torchstray.running.native import Hardware
from torchstray.running.notebooks import NotebookProgram, is_notebook
from torchstray.running.options import RunOptions
from torchstray.running.program import Program, UnusableProgramError
from torchstray.running.progress import progress_shown


@dataclass(frozen=True)
class Outcome:
    report: Report
    status: int
    """The program's own exit status."""


def run_program(program: Program, options: RunOptions) -> Outcome:
    if not is_notebook(program):
        return _MainProcess(options).run(program)
    notebook = NotebookProgram(program.target, program.args)
    outcome = _MainProcess(options).run(notebook)
    return replace(outcome, report=notebook.in_cells(outcome.report))


class _MainProcess:
    def __init__(self, options: RunOptions) -> None:
        self._options = options
        self._children = ChildProcesses()
        self._monitor = Monitor(options)

    def run(self, program: Program) -> Outcome:
        with (
            progress_shown(self._progress),
            self._children.followed(join, self._options),
            self._monitor.installed(self._children.folder, os.getpid()),
            program.as_main() as main,
        ):
            ending, findings = self._execute(program, main)
            if not ending.status:
                self._children.let_finish()
            profile = self._profile()
        return self._outcome(ending, findings, profile)

    def _execute(self, program: Program, main: ModuleType) -> tuple[Ending, list[Finding]]:
        try:
            with self._children.awaited():
                program.execute(main)
                wait_for_threads()
        except UnusableProgramError:
            raise
        except BaseException as error:
            # Here the traceback still keeps alive the models in the program's local variables.
            diagnosis = self._monitor.diagnosis
            diagnosis.finding_set.extend(annotate(error, diagnosis))
            return end_with(error), self._monitor.findings()
        return Ending(), self._monitor.findings()

    def _profile(self) -> Profile | None:
        profiles = self._monitor.profiles
        return profiles.chosen(has_children=self._children.result().processes > 0) if profiles else None

    def _outcome(self, ending: Ending, own: list[Finding], profile: Profile | None) -> Outcome:
        """Once the other processes have ended."""
        devices, children = self._monitor.devices, self._children.result()
        ending = ending.given(children)
        findings = tuple(FindingSet([*self._monitor.extra_findings(), *own, *children.report.findings]))
        is_used = self._options.device == NATIVE or devices.operations or children.operations
        if not (is_used or ending.status or findings):
            findings = (_unused_device(self._options.device),)
        caveats = (
            *devices.caveats,
            *children.report.caveats,
            *filter(None, [ending.caveat]),
            *(overflows(profile) if profile else ()),
        )
        report = Report(findings, f"Ran {self._progress()}.", tuple(dict.fromkeys(caveats)), profile=profile)
        is_complete = not (ending.status or ending.caveat)
        return Outcome(replace(report, complete=is_complete), ending.status)

    def _progress(self) -> str:
        devices, children = self._monitor.devices, self._children.result()
        steps = counted(self._monitor.diagnosis.training.steps + children.steps, "optimizer step")
        operations = devices.operations + children.operations
        processes = children.processes + bool(devices.operations)
        spread = f" in {processes} processes" if processes > 1 else ""
        if isinstance(devices, Hardware):
            return f"{steps} and {devices.describe(operations, spread)}"
        place = span_of(devices.device, devices.gpus)
        return f"{steps} and {counted(operations, 'operation')}{spread} on simulated {place}"


def _unused_device(kind: str) -> Finding:
    return finding_at(
        None,
        rule=Rule.DEVICE_MISMATCH,
        severity=Severity.WARNING,
        message=f"the program never used the simulated {kind} device, so no move was checked",
        detail="It may need an option that selects the device, or it may name the CPU outright.",
        help=f'model.to("{kind}")',
    )
