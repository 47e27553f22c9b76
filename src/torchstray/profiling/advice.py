"""The changes that would help most. Each is judged by estimating the step again as it would be afterwards."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torchstray.profiling.repeats import Repeat
from torchstray.profiling.roofline import (
    COPY_SECONDS,
    LAUNCH_SECONDS,
    Precision,
    Roofline,
    duration_of,
    verdict_on,
)
from torchstray.profiling.totals import NOTHING, Totals, TotalsByLine, total_of
from torchstray.report.finding import Location
from torchstray.report.profile import Change, Verdict
from torchstray.report.quantities import number, size

_MOST_CHANGES = 3
_LEAST_SAVING = 0.02
_GRAPHS_SAVE = 0.8
"""The share of the launches that a CUDA graph is assumed to save."""
_FUSION_SAVES = 0.5
"""The share of the elementwise kernels' time that a compiler is assumed to save."""


@dataclass(frozen=True)
class Advisor:
    lines: TotalsByLine
    """In an average step."""
    steps: int
    batch: int | None
    repeats: Sequence[Repeat]
    roofline: Roofline

    def changes(self) -> tuple[Change, ...]:
        step = total_of(self.lines)
        if not duration_of(step):
            return ()
        changes = [*self._launches(step), *self._copies(step), *self._waits(step), *self._kernels(step)]
        changes.sort(key=lambda change: -change.saving)
        return tuple(change for change in changes[:_MOST_CHANGES] if change.saving >= _LEAST_SAVING)

    def _launches(self, step: Totals) -> Iterator[Change]:
        idle = step.ops * LAUNCH_SECONDS - step.kernel_seconds
        if idle <= 0:
            return
        if step.batch_seconds:
            yield self._larger_batch(step, 2 ** math.ceil(math.log2(1 + idle / step.batch_seconds)))
        advice = (
            'Replay the launches as a CUDA graph, as `torch.compile(model, mode="reduce-overhead")` does.'
        )
        yield _change(advice, step, Totals(ops=(step.ops - step.fusible_ops) * _GRAPHS_SAVE))
        advice = "Give the optimizer `fused=True`, which makes its update one launch."
        yield _change(advice, step, Totals(ops=step.fusible_ops))

    def _larger_batch(self, step: Totals, factor: int) -> Change:
        """The saving is for the same number of samples, so what is copied or waited for may grow too."""
        if verdict_on(step) is Verdict.LAUNCH:
            growing = Totals(copy_seconds=step.copy_seconds - (step.to_device + step.to_host) * COPY_SECONDS)
        else:
            growing = Totals(copy_seconds=step.copy_seconds, syncs=step.syncs)
        larger = step.plus(growing._replace(memory_seconds=step.batch_seconds).times(factor - 1))
        if self.batch:
            advice = f"Raise the batch size from {self.batch:,}: roughly {self.batch * factor:,}"
        else:
            advice = f"Raise the batch size: roughly {factor:,} times as much"
        return Change(
            f"{advice} would fill the device.", 1 - duration_of(larger) / factor / duration_of(step)
        )

    def _copies(self, step: Totals) -> Iterator[Change]:
        for repeat in self.repeats:
            constant = repeat.constant
            name = f"`{constant.path}`" if constant.path else "this constant"
            advice = f"Keep {name} on the device, and do not upload it again."
            yield _change(
                advice, step, Totals(copy_seconds=self._seconds_a_step(repeat)), constant.uploaded_at
            )
        repeating = {repeat.constant.uploaded_at for repeat in self.repeats}
        copying = [
            line for line, totals in self.lines.items() if totals.copy_seconds and line not in repeating
        ]
        changes = [_fewer_copies(step, line, self.lines[line]) for line in copying]
        yield from sorted(changes, key=lambda change: -change.saving)[:2]

    def _seconds_a_step(self, repeat: Repeat) -> float:
        line = repeat.constant.uploaded_at
        limit = self.lines.get(line, NOTHING).copy_seconds if line else 0
        return min(repeat.totals.copy_seconds / max(self.steps, 1), limit)

    def _waits(self, step: Totals) -> Iterator[Change]:
        for line in sorted(self.lines, key=lambda line: -self.lines[line].syncs)[:2]:
            syncs = self.lines[line].syncs
            waits = "the wait" if syncs <= 1 else f"the {number(syncs)} waits"
            advice = f"Avoid {waits}: read values seldom, and use `torch.where` in place of a mask."
            yield _change(advice, step, Totals(syncs=syncs), line)

    def _kernels(self, step: Totals) -> Iterator[Change]:
        dtype = "bfloat16" if Precision.BFLOAT in self.roofline.teraflops else "float16"
        advice = f'Compute in 16 bits, under `torch.autocast("cuda", dtype=torch.{dtype})`.'
        if 2 * step.half_flops <= step.flops:  # What autocast has left in float32 stays there.
            yield _change(advice, step, Totals(memory_seconds=step.halving_saves))
        advice = "Fuse elementwise operations with `torch.compile(model)`, to pass over memory less often."
        yield _change(advice, step, Totals(memory_seconds=step.elementwise_seconds * _FUSION_SAVES))


def _fewer_copies(step: Totals, line: Location, totals: Totals) -> Change:
    copies = totals.to_device + totals.to_host
    if totals.to_host:
        advice = (
            f"Leave results on the device, and download them seldom: this line copies {size(totals.bytes)}."
        )
        return _change(advice, step, Totals(copy_seconds=totals.copy_seconds), line)
    if (copies - 1) * COPY_SECONDS > totals.copy_seconds / 2:
        advice = f"Stack these {number(copies)} small uploads into one."
        return _change(advice, step, Totals(copy_seconds=(copies - 1) * COPY_SECONDS), line)
    if totals.pinning_saves > totals.copy_seconds / 4:
        advice = (
            "Upload from pinned memory, as `DataLoader(pin_memory=True)` gives, with `non_blocking=True`."
        )
        return _change(advice, step, Totals(copy_seconds=totals.pinning_saves), line)
    advice = "If the data fits, upload it once and take batches on the device. Or send a smaller dtype."
    return _change(advice, step, Totals(copy_seconds=totals.copy_seconds), line)


def _change(advice: str, step: Totals, saved: Totals, location: Location | None = None) -> Change:
    return Change(advice, 1 - duration_of(step.minus(saved)) / duration_of(step), location)
