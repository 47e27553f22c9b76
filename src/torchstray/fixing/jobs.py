"""What the user asked to run, and how a trial launches it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from torchstray import dry_run
from torchstray.overlay import Overlay
from torchstray.report.finding import Location
from torchstray.running import Outcome, Program, RunOptions, run_and_exit
from torchstray.running.options import Extra

Publish = Callable[[Outcome], int]
Relocate = Callable[[Location], Location | None]
"""From a line of the unedited source to the same line after the edits."""


@dataclass(frozen=True)
class RunJob:
    program: Program
    options: RunOptions
    is_dry: ClassVar[bool] = False

    def launch(self, overlay: Overlay, extra: Extra, publish: Publish) -> None:
        overlay.enter()
        run_and_exit(self.program, replace(self.options, extras=(*self.options.extras, extra)), publish)

    def relocated(self, relocate: Relocate) -> Self:
        return self


@dataclass(frozen=True)
class DryRunJob:
    job: dry_run.Job
    is_dry: ClassVar[bool] = True

    @property
    def program(self) -> Program:
        return Program(self.job.target, self.job.args, self.job.is_module)

    def launch(self, overlay: Overlay, extra: Extra, publish: Publish) -> None:
        result = dry_run.dry_run(replace(self.job, extras=(*self.job.extras, extra)), overlay)
        publish(Outcome(result.report, result.status))

    def relocated(self, relocate: Relocate) -> Self:
        """`--whole` names loops by their lines."""
        whole = tuple((place.line and relocate(place)) or place for place in self.job.whole)
        return replace(self, job=replace(self.job, whole=whole))


Job = RunJob | DryRunJob
