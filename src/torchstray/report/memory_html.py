"""Memory over time, by kind, against the capacity. It is inline SVG, so the page still runs no script."""

from collections.abc import Iterator, Sequence
from html import escape

from torchstray.report import memory_wording as words
from torchstray.report.markup import element, label, prose
from torchstray.report.memory import DeviceMemory, Fit, MemoryKind
from torchstray.report.quantities import size

_PILLS = {Fit.FITS: "good", Fit.TIGHT: "warning", Fit.OVER: "error", Fit.GROWING: "error"}
_HEIGHT = 1000
_HEADROOM = 1.12
_MOSTLY_EMPTY = 8
"""A capacity that is so many times the need is left off the chart, or nothing else could be seen."""


def section(memories: Sequence[DeviceMemory], is_complete: bool) -> str:
    memory = words.fullest(memories)
    verdict = element("span", f"pill {_PILLS[memory.fit]}", escape(words.verdict(memory, is_complete)))
    parts = [
        element("div", "heading", label("memory") + verdict + prose(words.headline(memory, len(memories)))),
        _chart(memory),
        element("div", "legend", "".join(_legend(memory))),
        element("div", "use", "Sizes are at the peak. Time runs from left to right, counted in allocations."),
    ]
    return element("section", "memory", "".join(parts))


def _chart(memory: DeviceMemory) -> str:
    if not memory.timeline:
        return ""
    shows_capacity = memory.capacity <= _MOSTLY_EMPTY * memory.need
    top = _HEADROOM * max(memory.need, memory.capacity * shows_capacity)
    areas = "".join(_area(name, levels, top) for name, levels in reversed(list(_layers(memory))))
    picture = (
        f'<svg viewBox="0 0 {len(memory.timeline)} {_HEIGHT}" preserveAspectRatio="none" role="img" '
        f'aria-label="{escape(words.holders(memory))}">{areas}</svg>'
    )
    rules = _rule("peak", memory.need, top) + (_rule("capacity", memory.capacity, top) * shows_capacity)
    return element("div", "plot", picture + rules)


def _layers(memory: DeviceMemory) -> Iterator[tuple[str, list[int]]]:
    """From the bottom up, the height that each layer reaches."""
    levels = [memory.context] * len(memory.timeline)
    yield "context", levels
    for kind in MemoryKind:
        levels = [level + sample.by_kind[kind] for level, sample in zip(levels, memory.timeline, strict=True)]
        yield kind, levels
    yield "cache", [memory.context + sample.reserved for sample in memory.timeline]


def _area(name: str, levels: Sequence[int], top: float) -> str:
    steps = "".join(f"V{_HEIGHT * (1 - level / top):.0f}h1" for level in levels)
    return f'<path class="ts-{name}" d="M0 {_HEIGHT}{steps}V{_HEIGHT}z"/>'


def _rule(name: str, level: int, top: float) -> str:
    text = f"<span>{name} {size(level)}</span>"
    return f'<div class="ts-level ts-{name}" style="bottom: {level / top:.1%}">{text}</div>'


def _legend(memory: DeviceMemory) -> Iterator[str]:
    *kinds, cache, context = words.parts(memory).items()
    for layer, (name, total) in [
        *((kind[0], kind) for kind in kinds),
        ("cache", cache),
        ("context", context),
    ]:
        yield element("span", f"swatch {layer}", f"{escape(name)} {size(total)}")
