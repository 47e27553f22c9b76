"""What the text and the HTML of a report say of memory."""

from collections.abc import Sequence

from torchstray.report.memory import DeviceMemory, Fit
from torchstray.report.quantities import size

_LEAST_SHARE = 0.01
_VERDICTS = {
    Fit.FITS: "fits",
    Fit.TIGHT: "may not fit",
    Fit.OVER: "does not fit",
    Fit.GROWING: "keeps growing",
}


def verdict(memory: DeviceMemory, is_complete: bool) -> str:
    """A run that ended early may not have reached its peak."""
    return "fits so far" if memory.fit is Fit.FITS and not is_complete else _VERDICTS[memory.fit]


def fullest(memories: Sequence[DeviceMemory]) -> DeviceMemory:
    return max(memories, key=lambda memory: (memory.fit is not Fit.FITS, memory.peak_allocated))


def headline(memory: DeviceMemory, gpus: int = 1) -> str:
    """What follows the verdict."""
    which = f" (the fullest of {gpus})" if gpus > 1 else ""
    kept = memory.kept_by_cut_iterations
    more = f". The cut iterations would keep {size(kept)} more" if kept >= _LEAST_SHARE * memory.need else ""
    return (
        f"{memory.device}{which} peaks at {size(memory.need)} of the {memory.card}'s "
        f"{size(memory.capacity)}, with {size(memory.peak_allocated)} in tensors{more}"
    )


def in_one_line(memories: Sequence[DeviceMemory], is_complete: bool) -> str:
    memory = fullest(memories)
    return f"{verdict(memory, is_complete)}. {headline(memory, len(memories))}."


def parts(memory: DeviceMemory) -> dict[str, int]:
    """They add up to the need."""
    return {
        **{str(kind): total for kind, total in sorted(memory.by_kind.items(), key=lambda pair: -pair[1])},
        "the allocator's cache and gaps": memory.peak_reserved - memory.peak_allocated,
        "CUDA's context": memory.context,
    }


def holders(memory: DeviceMemory) -> str:
    shown = ((name, total) for name, total in parts(memory).items() if total >= _LEAST_SHARE * memory.need)
    return ", ".join(f"{name} {size(total)}" for name, total in shown)
