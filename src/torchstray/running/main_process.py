"""The first process of a run. It executes the program, and makes one report for all the processes."""

import gc
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

from torchstray.compat.shutdown import join_threads, run_exit_handlers
from torchstray.device_names import NATIVE, span_of
from torchstray.devices.patches.hardware import missed_devices
from torchstray.diagnose.findings import FindingSet, finding_at
from torchstray.report.finding import Finding, Severity
from torchstray.report.report import Report
from torchstray.report.wording import counted
from torchstray.rules import Rule
from torchstray.running.child_processes import ChildProcesses
from torchstray.running.coverage import read_coverage
from torchstray.running.endings import (
    STOPPED,
    Ending,
    StepLimitReached,
    end_with,
    error_behind,
    wait_for_threads,
)
from torchstray.running.monitor import Monitor, join
from torchstray.running.native import Hardware
from torchstray.running.notebooks import NotebookProgram, is_notebook
from torchstray.running.open_files import flush_files
from torchstray.running.options import RunOptions
from torchstray.running.process_tree import descendants
from torchstray.running.program import Program, UnusableProgramError
from torchstray.running.progress import progress_shown
from torchstray.running.ranks import own_rank
from torchstray.running.sudden_endings import claim_ending, end_process, sudden_endings_caught


@dataclass(frozen=True)
class Outcome:
    report: Report
    status: int
    """The program's own exit status."""


def run_program(program: Program, options: RunOptions) -> Outcome:
    """Run a program in a process that has to live on, such as that of a test.

    The step limit is then an exception in the program, and its `atexit` handlers wait for the process to end.
    """
    return _Run(program, options).run()


def run_and_exit(program: Program, options: RunOptions, publish: Callable[[Outcome], int]) -> NoReturn:
    """Run a program as the whole of this process, and exit with the status that `publish` gives.

    `publish` is called once, however the program ends. At the step limit, SIGTERM, `os._exit` and `exec` it
    is called from inside the program, and the caller's stack is never unwound.
    """
    outcome = _FinalRun(program, options, publish).run()
    sys.exit(publish(outcome))


class _Run:
    def __init__(self, program: Program, options: RunOptions) -> None:
        self._program = NotebookProgram(program.target, program.args) if is_notebook(program) else program
        self._options = replace(options, project=(program.home(), str(Path.cwd())))
        self._pid = os.getpid()
        self._children = ChildProcesses()
        self._monitor = Monitor(self._options, self._stop)
        self._status_line = ExitStack()

    def run(self) -> Outcome:
        with self._status_line:
            self._status_line.enter_context(progress_shown(self._status))
            with (
                self._children.followed(join, self._options),
                self._monitor.installed(self._children.folder, self._pid),
            ):
                ending, findings = self._execute()
                if not ending.status:
                    self._children.let_finish()
                self._children.end_stragglers()
                return self._outcome(ending, findings)

    def _execute(self) -> tuple[Ending, list[Finding]]:
        with self._program.as_main() as main, self._children.heard(self._stop):
            try:
                self._program.execute(main)
            except UnusableProgramError:
                raise
            except BaseException as error:
                # Here the traceback still keeps alive the models in the program's local variables.
                return self._shut_down(self._ending_of(error))
            return self._shut_down(Ending())

    def _ending_of(self, error: BaseException) -> Ending:
        self._monitor.explain(error_behind(error))
        return end_with(error)

    def _shut_down(self, ending: Ending) -> tuple[Ending, list[Finding]]:
        if not ending.caveat:
            try:
                wait_for_threads()
                self._children.join()
            except (StepLimitReached, KeyboardInterrupt) as error:
                ending = end_with(error)
        return ending, self._monitor.findings()

    def _stop(self) -> None:
        """The step limit has been reached, here or in a child."""
        raise StepLimitReached

    def _outcome(self, ending: Ending, own: list[Finding]) -> Outcome:
        """The last thing to happen in the run: it closes the extras."""
        monitor, children = self._monitor, self._children.result()
        ending = ending.given(children, monitor.swallowed)
        profile = monitor.profiles.chosen(has_children=children.processes > 0) if monitor.profiles else None
        monitor.close_extras()
        findings = tuple(FindingSet([*monitor.extra_findings(), *own, *children.report.findings]))
        is_used = self._options.device == NATIVE or monitor.devices.operations or children.operations
        if not (is_used or ending.status or findings):
            findings = (_unused_device(self._options.device),)
        coverage = read_coverage(self._children.folder)
        caveats = (
            *monitor.devices.caveats,
            *children.report.caveats,
            *(self._children.caveats if self._options.device != NATIVE else ()),
            *coverage.caveats,
            *monitor.swallowed.caveats,
            *filter(None, [ending.caveat]),
        )
        report = Report(
            findings,
            f"Ran {self._progress()}.",
            tuple(dict.fromkeys(caveats)),
            profile=profile,
            complete=children.report.complete
            and not (ending.status or ending.caveat or monitor.swallowed.caveats),
            not_run=coverage.not_run,
            memory=monitor.memories.of_all_processes() if monitor.memories else (),
        )
        if isinstance(self._program, NotebookProgram):
            report = self._program.in_cells(report)
        return Outcome(report, ending.status)

    def _status(self) -> str:
        shortcuts = self._monitor.shortcuts
        return self._progress() + (shortcuts.progress() if shortcuts else "")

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


class _FinalRun(_Run):
    """A run that owns its process, and so can end it in all the ways that Python can."""

    def __init__(self, program: Program, options: RunOptions, publish: Callable[[Outcome], int]) -> None:
        super().__init__(program, options)
        self._publish = publish
        self._strangers = descendants()
        """Children that are not the program's, such as the `tee` of a shell's `> >(tee log)`."""

    def _execute(self) -> tuple[Ending, list[Finding]]:
        with sudden_endings_caught(self._end_now):
            result = super()._execute()
            gc.collect()  # Destructors find the device still there.
            claim_ending()
        return result

    def _shut_down(self, ending: Ending) -> tuple[Ending, list[Finding]]:
        if os.getpid() != self._pid:  # The program forked, and this copy has no report to give.
            sys.exit(ending.status)
        try:
            join_threads()
        except KeyboardInterrupt as error:
            self._end_now(end_with(error))
        findings = self._monitor.findings()  # An exit handler may shut down a real device.
        run_exit_handlers()
        flush_files()
        return ending, [*findings, *self._monitor.diagnosis.finding_set]

    def _stop(self) -> None:
        self._end_now(STOPPED)

    def _end_now(self, ending: Ending) -> None:
        def report() -> int:
            if ending is STOPPED and (own_rank() is not None or self._children.result().reached_steps):
                self._children.let_finish()
            outcome = self._outcome(ending, self._monitor.findings())
            self._status_line.close()
            self._children.close()
            return self._publish(outcome)

        end_process(report, spared=self._strangers)


def _unused_device(kind: str) -> Finding:
    missed = next(iter(missed_devices()), None)
    return finding_at(
        None,
        rule=Rule.DEVICE_MISMATCH,
        severity=Severity.WARNING,
        message=f"the program never used the simulated {kind} device, so no move was checked",
        detail=f"It looked for {missed}, and found none."
        if missed
        else "It may need an option that selects the device, or it may name the CPU outright.",
        help=f"--device {missed}  # before the script's name" if missed else f'model.to("{kind}")',
    )
