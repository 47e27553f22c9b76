"""The result of a self-check: as text for a person, and as a file that a later check can replay."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Self

from torchstray.device_names import BACKENDS
from torchstray.report.quantities import size
from torchstray.report.wording import counted, printable
from torchstray.selfcheck.accelerator import Accelerator
from torchstray.selfcheck.outcomes import Grade, ProbeResult, Suite, is_ok, is_unclear, peaks_in, reason_in

_VERSION = 1
_HEADINGS = {
    Grade.FALSE_ALARM: "The simulator refuses what the real device runs",
    Grade.MISSED: "The simulator does not refuse what the real device refuses",
    Grade.OTHER_RESULT: "Both run it, with different results",
}


@dataclass(frozen=True)
class Results:
    accelerator: Accelerator
    versions: dict[str, str]
    """Of the software that gave the real outcomes."""
    comparisons: list[ProbeResult]

    @property
    def compared(self) -> list[ProbeResult]:
        return [each for each in self.comparisons if each.grade is not Grade.NOT_COMPARED]

    @property
    def differences(self) -> list[ProbeResult]:
        return [each for each in self.comparisons if each.grade.is_difference]

    def to_json(self) -> str:
        """One line for each probe, so that two files can be compared by `diff`."""
        head = {"version": _VERSION, "versions": self.versions, "accelerator": asdict(self.accelerator)}
        rows = ",\n".join(json.dumps(asdict(each) | {"grade": each.grade}) for each in self.comparisons)
        return f'{json.dumps(head).removesuffix("}")},\n"probes": [\n{rows}\n]}}\n'

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Raises ValueError for what `to_json` cannot have written."""
        match json.loads(text):
            case {
                "version": 1,
                "versions": dict(versions),
                "accelerator": {"kind": str(kind), "name": str(name), "count": 1 | 2 as count} as rest,
                "probes": list(rows),
            } if kind in BACKENDS and isinstance(properties := rest.get("properties", {}), dict):
                return cls(Accelerator(kind, name, count, properties), versions, list(map(_comparison, rows)))
        raise ValueError("it was not written by `torchstray selfcheck --output`")

    def __str__(self) -> str:
        return "\n".join(map(printable, [*self._differences(), *self._table(), *self._summary()]))

    def _differences(self) -> Iterator[str]:
        for grade, heading in _HEADINGS.items():
            if chosen := [each for each in self.comparisons if each.grade is grade]:
                yield f"{heading}:"
                for each in chosen:
                    yield f"  [{each.suite}] {each.probe}"
                    yield f"    real:      {_readable(each.suite, each.real)}"
                    yield f"    simulated: {_readable(each.suite, each.simulated)}"
                yield ""

    def _table(self) -> Iterator[str]:
        yield f"{'':9}{'agree':>8}{'differ':>8}{'not compared':>14}"
        for suite in Suite:
            if grades := [each.grade for each in self.comparisons if each.suite is suite]:
                differ, unknown = sum(each.is_difference for each in grades), grades.count(Grade.NOT_COMPARED)
                yield f"{suite:9}{len(grades) - differ - unknown:8,}{differ:8,}{unknown:14,}"
        yield ""

    def _summary(self) -> Iterator[str]:
        reasons = Counter(
            reason_in(each.real if is_unclear(each.real) else each.simulated)
            for each in self.comparisons
            if each.grade is Grade.NOT_COMPARED
        )
        for reason, number in reasons.most_common():
            yield f"Not compared: {counted(number, 'probe')}, because {reason}."
        if reworded := sum(each.grade is Grade.OTHER_WORDS for each in self.comparisons):
            yield f"In {counted(reworded, 'probe')} both refuse, in other words. That counts as agreement."
        compared, agreed = len(self.compared), len(self.compared) - len(self.differences)
        # Rounded down, so that 100% means all.
        share = f" ({1000 * agreed // compared / 10:g}%)" if compared else ""
        name = self.accelerator.name
        yield f"The simulator agrees with {name} on {agreed:,} of {compared:,} probes{share}."


def _comparison(row: object) -> ProbeResult:
    match row:
        case {"suite": str(suite), "probe": str(probe), "real": str(real), "simulated": str(simulated)}:
            if Suite(suite) is Suite.MEMORY and is_ok(real):
                peaks_in(real)
            return ProbeResult(Suite(suite), probe, real, simulated)
    raise ValueError("one of its probes lacks a suite, a name or an outcome")


def _readable(suite: Suite, outcome: str) -> str:
    if suite is Suite.MEMORY and is_ok(outcome):
        return ", ".join(f"{size(amount)} {key}" for key, amount in peaks_in(outcome).items())
    return reason_in(outcome)
