"""The rule `out-of-memory`: what holds the memory, which line to change, and what would fit."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter

import torch

from torchstray.devices.cuda.memory.gpu import GpuMemory
from torchstray.devices.cuda.memory.history import Allocation
from torchstray.diagnose.findings import finding_at, format_location
from torchstray.diagnose.memory.model_calls import ModelCall
from torchstray.diagnose.memory.what_fits import batch_setting, batch_that_fits, fixed_need, smallest_card
from torchstray.report.finding import Finding, Location, Severity
from torchstray.report.memory import RESERVED_ERROR, DeviceMemory, Fit, MemoryKind
from torchstray.report.memory_wording import holders
from torchstray.report.quantities import size
from torchstray.report.wording import counted
from torchstray.rules import Rule
from torchstray.state.tags import location_at

_MOST_LINES = 3
_LEAST_SHARE = 0.05
_MUCH_IN_GAPS = 0.15


@dataclass(frozen=True)
class FailedAllocation:
    """An allocation that there was no room for."""

    device: torch.device
    error: str
    location: Location | None


def out_of_memory_finding(
    gpu: GpuMemory,
    summary: DeviceMemory,
    call: ModelCall | None,
    failure: FailedAllocation | None,
    is_compiled: bool,
) -> Finding:
    allocations = gpu.history.at_peak()
    is_whole_need = gpu.has_overflowed or failure is None
    fitting = batch_that_fits(gpu, summary, call.batch) if call and is_whole_need else 0
    location, remedy = _remedy(summary, allocations, call, fitting)
    options = [*_what_would_fit(gpu, summary, call, fitting)] if is_whole_need else []
    options += ["`torch.compile` ran eagerly, and its fused kernels may need less."] * is_compiled
    return finding_at(
        location or (failure.location if failure else None),
        rule=Rule.OUT_OF_MEMORY,
        severity=Severity.ERROR if summary.fit is Fit.OVER else Severity.WARNING,
        message=_message(gpu, summary, is_whole_need),
        used_at=failure.location if failure else None,
        raises=failure.error.partition(" GPU ")[0] if failure else None,
        detail="\n".join([_what_holds_it(summary, allocations), " ".join(options)]).strip(),
        help=remedy,
    )


def caught_finding(
    failures: Sequence[FailedAllocation], has_stepped: bool, has_called_a_model: bool
) -> Finding:
    """A search for a batch size is no fault. A loop that skips every batch is."""
    is_stuck = len(failures) > 1 and not (has_stepped or has_called_a_model)
    return finding_at(
        failures[0].location,
        rule=Rule.OUT_OF_MEMORY,
        severity=Severity.WARNING if is_stuck else Severity.NOTE,
        message=f"{failures[0].device} ran out of memory {counted(len(failures), 'time')}, and the program "
        f"caught the error{' but never got a batch through' if is_stuck else ''}",
        raises=failures[0].error.partition(" GPU ")[0],
        help="# Start from a smaller batch." if is_stuck else "",
    )


def _message(gpu: GpuMemory, summary: DeviceMemory, is_whole_need: bool) -> str:
    room = f"the {summary.card} has {size(summary.capacity)}"
    if gpu.fraction < 1:
        room = f"its memory fraction allows {size(gpu.allocator.limit)}"
    if not is_whole_need:
        return f"the job runs out of memory on {summary.device}, where {room}"
    doubt = ": too close to be sure" if summary.fit is Fit.TIGHT else ""
    return f"the job needs {size(summary.need)} on {summary.device}, and {room}{doubt}"


def _what_holds_it(summary: DeviceMemory, allocations: Sequence[Allocation]) -> str:
    by_line: Counter[Location] = Counter()
    for each in allocations:
        if each.kind is MemoryKind.ACTIVATIONS and each.site is not None:
            by_line[location_at(each.site)] += each.size
    lines = [
        f"{format_location(line)} ({size(total)})"
        for line, total in by_line.most_common(_MOST_LINES)
        if total >= _LEAST_SHARE * summary.peak_allocated
    ]
    sources = f" The largest activations come from {', '.join(lines)}." if lines else ""
    return f"At the peak: {holders(summary)}.{sources}"


def _what_would_fit(
    gpu: GpuMemory, summary: DeviceMemory, call: ModelCall | None, fitting: int
) -> Iterator[str]:
    if call and fitting:
        yield f"A batch of about {fitting:,} would fit, where it is now {call.batch:,}."
    elif call:
        yield (
            f"No batch size would fit: it takes {size(fixed_need(summary))} without any activations."
            if (fixed_need(summary) > summary.by_kind[MemoryKind.ACTIVATIONS])
            else "Not even a batch of 1 would fit."
        )
    if card := smallest_card(gpu.card, summary.peak_reserved):
        yield f"The smallest card that takes it as it is: `--gpu-model {card}`."
    else:
        yield "No single card that torchstray knows takes it as it is."
    if summary.peak_allocated < min(gpu.allocator.limit, (1 - _MUCH_IN_GAPS) * summary.peak_reserved):
        yield "Much is lost in gaps between blocks: try `PYTORCH_ALLOC_CONF=expandable_segments:True`."


def _remedy(
    summary: DeviceMemory, allocations: Sequence[Allocation], call: ModelCall | None, fitting: int
) -> tuple[Location | None, str]:
    """The line to change, and how."""
    by_kind = summary.by_kind
    activations = by_kind[MemoryKind.ACTIVATIONS]
    if call and call.has_needless_graph and 2 * activations > summary.peak_allocated:
        return call.location, "with torch.no_grad():  # around this call, whose graph is kept and never used"
    if call and fitting:
        if setting := batch_setting(call.files, call.batch):
            return setting.location, setting.changed_to(fitting)
        then = "accumulate gradients if need be" if call.is_training else "loop over the batches"
        remedy = f"# Lower the batch size from {call.batch} to {fitting}, and {then}."
        return _heaviest_line(allocations, MemoryKind.ACTIVATIONS), remedy
    kind = max(by_kind, key=by_kind.__getitem__)
    remedy = _FUSE if kind is MemoryKind.OPTIMIZER and _fits_if_fused(summary) else _REMEDIES[kind]
    return _heaviest_line(allocations, kind), remedy


def _fits_if_fused(summary: DeviceMemory) -> bool:
    """Adam keeps two values for each gradient. A third is the copy that its default form makes."""
    copy = summary.by_kind[MemoryKind.GRADIENTS]
    room = (1 - RESERVED_ERROR) * (summary.capacity - summary.context)
    return summary.by_kind[MemoryKind.OPTIMIZER] >= 3 * copy and summary.peak_allocated - copy <= room


def _heaviest_line(allocations: Sequence[Allocation], kind: MemoryKind) -> Location | None:
    """What backward takes follows from the forward pass, so a line of that is the one to change."""
    of_kind = [each for each in allocations if each.kind is kind]
    by_line: Counter[Location | None] = Counter()
    for each in sorted(
        [each for each in of_kind if not each.in_backward] or of_kind, key=attrgetter("number")
    ):
        by_line[each.user_line] += each.size
    return max(by_line, key=by_line.__getitem__, default=None)


_TRAIN_LESS = "# Train fewer weights (freeze layers, or use LoRA), or shard them over several GPUs with FSDP."
_FUSE = "# Give the optimizer `fused=True`, so that its step makes no copy of the weights."
_REMEDIES = {
    MemoryKind.WEIGHTS: "# Load the model in 16 bits, or shard it over several GPUs with FSDP.",
    MemoryKind.GRADIENTS: _TRAIN_LESS,
    MemoryKind.OPTIMIZER: _TRAIN_LESS,
    MemoryKind.ACTIVATIONS: "# Use smaller inputs, or compute this in chunks or under `checkpoint`.",
    MemoryKind.OTHER: "# Keep this on the CPU, and move one batch at a time.",
}
