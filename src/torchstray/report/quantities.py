"""Numbers as a person reads them."""

from collections.abc import Sequence


def number(value: float) -> str:
    """A count in full, or an average to three figures or so."""
    return f"{value:,.0f}" if value == int(value) or value >= 100 else f"{value:.3g}"


def size(count: float) -> str:
    return _scaled(count, 1024, (" B", " KiB", " MiB", " GiB", " TiB"))


def large(count: float) -> str:
    return _scaled(count, 1000, ("", " k", " M", " G", " T", " P"))


def duration(seconds: float) -> str:
    """To two figures, since it is an estimate."""
    return _scaled(float(f"{seconds * 1e9:.2g}"), 1000, (" ns", " us", " ms", " s"))


def long_duration(seconds: float) -> str:
    """Like `duration`, and in minutes, hours or days once there are two of them."""
    for unit, length in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{number(float(f'{seconds / length:.2g}'))} {unit}"
    return duration(seconds)


def _scaled(value: float, base: int, units: Sequence[str]) -> str:
    power = 0
    while value >= base and power < len(units) - 1:
        value, power = value / base, power + 1
    return number(value) + units[power]
