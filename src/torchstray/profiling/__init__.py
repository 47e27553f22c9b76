"""`torchstray run --profile`: what a program would cost on a GPU, and why."""

import torch  # noqa: F401 - Before any module of ours is half loaded: see `diagnose.subprocesses`.

from torchstray.compat.patching import patched
from torchstray.devices.machine import Machine
from torchstray.diagnose.dispatch import Dispatcher
from torchstray.diagnose.watches.live_objects import LiveObjects
from torchstray.profiling import foreach
from torchstray.profiling.advice import Advisor
from torchstray.profiling.job_time import JobTime
from torchstray.profiling.kernels import Kernels
from torchstray.profiling.line_costs import LineCosts
from torchstray.profiling.repeats import Repeats
from torchstray.profiling.roofline import ROOFLINES, cost_of, duration_of, verdict_on
from torchstray.profiling.steps import Steps
from torchstray.profiling.totals import NOTHING, total_of
from torchstray.profiling.traffic import Traffic
from torchstray.report.finding import Finding
from torchstray.report.profile import Profile, ProfiledLine


class Profiler:
    """Made inside a simulation of CUDA, before the program starts. It counts until the simulation ends."""

    def __init__(self, machine: Machine, live_objects: LiveObjects, gpu_model: str) -> None:
        self._machine = machine
        self._card = machine.card
        self._roofline = ROOFLINES[gpu_model]
        self._line_costs = LineCosts()
        self._job_time = JobTime(self._line_costs)
        self._kernels = Kernels(machine, self._line_costs, self._roofline)
        self._steps = Steps(self._line_costs, self._kernels)
        self._repeats = Repeats(live_objects, self._steps)
        self._traffic = Traffic(self._line_costs, self._roofline, self._kernels, self._repeats)

    def start(self) -> None:
        machine = self._machine
        machine.hooks.add(self._kernels)
        self._traffic.install(machine)
        machine.cleanup.enter_context(patched(foreach.patches(self._line_costs)))
        machine.cleanup.enter_context(patched(self._steps.patches()))
        machine.global_observers += (Dispatcher(self._traffic, self._job_time),)

    def count_optimizer_step(self) -> None:
        self._steps.count_optimizer_step()

    def findings(self) -> list[Finding]:
        return [repeat.constant.finding(repeat.totals) for repeat in self._repeats]

    def profile(self) -> Profile:
        counter, totals = self._steps.counter(), self._line_costs.so_far()
        steady = {
            line: counter.end.get(line, NOTHING)
            .minus(counter.start.get(line, NOTHING))
            .per(counter.steady_steps)
            for line in sorted(totals, key=lambda line: (line.file, line.line))
        }
        step = total_of(steady)
        advisor = Advisor(steady, counter.steps, self._steps.batch, list(self._repeats), self._roofline)
        return Profile(
            card=self._card.name,
            steps=counter.steps,
            unit=counter.unit,
            steady_steps=counter.steady_steps,
            verdict=verdict_on(step),
            seconds=duration_of(step),
            step=cost_of(step),
            before=total_of(counter.start).counts,
            after=total_of(totals).minus(total_of(counter.end)).counts,
            lines=tuple(ProfiledLine(line, totals[line].counts, cost_of(steady[line])) for line in steady),
            changes=advisor.changes(),
            job_seconds=self._job_time.seconds(),
            assumptions=self._roofline.assumptions(),
        )
