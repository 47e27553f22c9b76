"""The outcomes of a survey that say something of CUDA, and the file that keeps them."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from conformance.refusals.files import VERDICTS, write_by_line

_NOT_CUDAS = {
    "it follows from a value that no kernel computed": (
        r"OutOfMemoryError|can't allocate memory|INTERNAL ASSERT FAILED|weights cannot be negative",
        r"repeats can not be negative|Expected all rows of lengths|should not contain infs or NaNs",
        r"svd_backward: The singular vectors|index -\d+ is out of bounds|expected a non-empty list",
        r"cudaErrorUnknown",
    ),
    "Triton does not start on the null driver": (r"libcuda\.so cannot found",),
    "cuDNN does not start on it": (r"CUDNN_STATUS_NOT_INITIALIZED|cuDNN version \d+ is not",),
    "the null driver is used with cuSOLVER alone": (r"not supported with cuSOLVER backend",),
    "it is a mix of devices, which conformance/mixes covers": (r"tensor_indices_or_sections to be on cpu",),
}
"""Why an error on the null driver is no refusal, and the patterns of such errors."""
_ARTEFACT = re.compile("|".join(pattern for patterns in _NOT_CUDAS.values() for pattern in patterns))
_ALSO_WHERE_THE_CPU_FAILS = re.compile(
    r"not implemented for '(Half|BFloat16)'|a deterministic implementation"
)
"""The simulator computes 16 bits wider where the CPU fails, so it has to know these."""


@dataclass(frozen=True)
class Verdict:
    key: str
    """Of the sample."""
    is_held_out: bool
    """Whether the rules were derived without it."""
    cpu_runs: bool
    outcomes: tuple[str | None, str | None]
    """CUDA's, with deterministic mode off and on. None if it says nothing."""


def is_artefact(outcome: str) -> bool:
    return bool(_ARTEFACT.search(outcome))


def is_refusal(error: str, cpu_runs: bool) -> bool:
    return not is_artefact(error) and (cpu_runs or bool(_ALSO_WHERE_THE_CPU_FAILS.search(error)))


def verdicts_in(survey: dict[str, Any]) -> Iterator[Verdict]:
    """A sample that fails everywhere is kept only if CUDA alone runs another of the same dtype."""
    only_cuda = any(on_cpu != "ok" == on_cuda for _, _, on_cpu, on_cuda, _ in survey["outcomes"])
    for key, is_held_out, on_cpu, *on_cuda in survey["outcomes"]:
        # Its operand has values that the CPU checks and the null driver cannot.
        if "expects no fully masked out rows" in on_cpu:
            continue
        telling = [
            each if each == "ok" or (each and is_refusal(each, on_cpu == "ok")) else None for each in on_cuda
        ]
        if any(telling) or only_cuda:
            yield Verdict(key, is_held_out, on_cpu == "ok", tuple(telling))


def save(recorded_on: str, surveys: dict[str, dict[str, Any]]) -> None:
    """A line for each operation and capability. Dtypes with the same verdicts are listed together."""
    numbers: dict[str | None, int] = {"ok": 0}
    lines: dict[str, dict[str, list[str]]] = {}
    for capability, found in surveys.items():
        for job, survey in found.items():
            name, dtypes = job.split()
            words = [_packed(verdict, numbers) for verdict in verdicts_in(survey)] if survey else []
            if words:
                lines.setdefault(f"{name} {capability}", {}).setdefault(" ".join(words), []).append(dtypes)
    operations = {
        title: {" ".join(dtypes): text for text, dtypes in line.items()} for title, line in lines.items()
    }
    write_by_line(VERDICTS, {"recorded_on": recorded_on, "operations": operations, "outcomes": list(numbers)})


def load(capability: str) -> dict[tuple[str, str], list[Verdict]]:
    """By operation and dtypes. For another capability than the usual one, only where it differs."""
    stored = json.loads(VERDICTS.read_text())
    return {
        (title.split()[0], dtypes): [_unpacked(word, stored["outcomes"]) for word in text.split()]
        for title, line in stored["operations"].items()
        if title.split()[1] == capability
        for listed, text in line.items()
        for dtypes in listed.split()
    }


def _packed(verdict: Verdict, numbers: dict[str | None, int]) -> str:
    """The key, "H" if held out, "G" if the CPU fails, and the outcomes' numbers unless both are "ok"."""
    outcomes = [numbers.setdefault(outcome, len(numbers)) for outcome in verdict.outcomes]
    flags = "H" * verdict.is_held_out + "G" * (not verdict.cpu_runs)
    return verdict.key + flags + "".join(f":{number}" for number in outcomes if any(outcomes))


def _unpacked(word: str, outcomes: list[str | None]) -> Verdict:
    head, *numbers = word.split(":")
    return Verdict(
        head.rstrip("HG"), "H" in head, "G" not in head, tuple(outcomes[int(n)] for n in numbers or "00")
    )
