"""What came of a probe, as one line of text, and how well two such outcomes agree.

An outcome is `ok` and perhaps a result, or an error's type and first line, or `unclear:` and the reason.
"""

import json
from dataclasses import dataclass
from enum import StrEnum

from torchstray.report.memory import ALLOCATED_ERROR, RESERVED_ERROR

_UNCLEAR = "unclear: "
_TOLERANCES = {"allocated": ALLOCATED_ERROR, "reserved": RESERVED_ERROR}


class Suite(StrEnum):
    """In the order in which they run: the quickest first."""

    MOVES = "moves"
    REFUSALS = "refusals"
    MIXES = "mixes"
    MEMORY = "memory"


class Grade(StrEnum):
    SAME = "same"
    OTHER_WORDS = "other-words"
    """Both refuse, with different errors."""
    FALSE_ALARM = "false-alarm"
    MISSED = "missed"
    OTHER_RESULT = "other-result"
    NOT_COMPARED = "not-compared"

    @property
    def is_difference(self) -> bool:
        return self in (Grade.FALSE_ALARM, Grade.MISSED, Grade.OTHER_RESULT)


@dataclass(frozen=True)
class ProbeResult:
    suite: Suite
    probe: str
    real: str
    simulated: str

    @property
    def grade(self) -> Grade:
        if is_unclear(self.real) or self.simulated == OUT_OF_TIME:
            return Grade.NOT_COMPARED
        if self.real == self.simulated:
            return Grade.SAME
        if not is_ok(self.real):
            is_refused = not is_ok(self.simulated) and self.simulated != CRASHED
            return Grade.OTHER_WORDS if is_refused else Grade.MISSED
        if not is_ok(self.simulated):
            return Grade.FALSE_ALARM
        is_close = self.suite is Suite.MEMORY and _peaks_agree(self.real, self.simulated)
        return Grade.SAME if is_close else Grade.OTHER_RESULT


def ok(result: object) -> str:
    return f"ok {json.dumps(result)}"


def is_ok(outcome: str) -> bool:
    return outcome.partition(" ")[0] == "ok"


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def unclear(reason: str) -> str:
    """The outcome of a probe that says nothing about the device."""
    return f"{_UNCLEAR}{reason}"


def is_unclear(outcome: str) -> bool:
    return outcome.startswith(_UNCLEAR)


def reason_in(outcome: str) -> str:
    return outcome.removeprefix(_UNCLEAR)


def peaks_in(outcome: str) -> dict[str, int]:
    """The bytes that a memory workload gave. Raises ValueError if `outcome` holds none."""
    match json.loads(outcome.removeprefix("ok ")):
        case {"allocated": int(allocated), "reserved": int(reserved)}:
            return {"allocated": allocated, "reserved": reserved}
    raise ValueError(f"{outcome!r} gives no peaks")


def _peaks_agree(real: str, simulated: str) -> bool:
    wanted, found = peaks_in(real), peaks_in(simulated)
    return all(abs(found[key] - wanted[key]) <= share * wanted[key] for key, share in _TOLERANCES.items())


OUT_OF_TIME = unclear("the time ran out")
CRASHED = unclear("the process crashed or hung")
