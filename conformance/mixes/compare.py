"""Holds the simulation against the recorded verdicts: `python -m conformance.mixes.compare [-v] cuda|xla`."""

import sys
import tomllib
from collections import Counter
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

import torch

from conformance.mixes import verdicts
from conformance.mixes.record import SUITES
from torchstray.devices.simulation import Simulation
from torchstray.selfcheck import mix_probes
from torchstray.selfcheck.outcomes import is_ok
from torchstray.selfcheck.trials import DEVICES, MixTrial, attempt, attempt_on_cpu, tensors_of

_LEAST_REFUSED = {"cuda": 0.99, "xla": 0.96}


class Grade(Enum):
    SAME_ERROR = "refused, with the same first line"
    OTHER_ERROR = "refused, in other words"
    MISSED = "accepted, though the real device refuses"
    SAME_RESULT = "accepted, with the result on the same device"
    OTHER_DEVICE = "accepted, with the result on another device"
    OTHER_VALUES = "not bit-equal to a CPU run, once accepted or carried on from"
    FALSE_ALARM = "refused, though the real device accepts"


@dataclass(frozen=True)
class Comparison:
    grade: Grade
    mix: str
    real: str
    simulated: str


def compare(kind: str, suite: str) -> list[Comparison]:
    """Trials that only the recording's version of torch has are passed over."""
    recorded = verdicts.load(f"{kind}_{suite}")
    makers = SUITES[suite].groups()
    trials = [(group, trial) for group in makers if group in recorded for trial in makers[group]()]
    on_cpu = [(_on_cpu(trial), _on_cpu(trial.differentiated())) for _, trial in trials]
    with Simulation(kind, gpus=len(DEVICES[kind]) - 1) as simulation:
        return [
            _compare(simulation, f"{group} [{trial.key}]", trial, placement, real, expected)
            for (group, trial), expected in zip(trials, on_cpu, strict=True)
            for placement, real in recorded[group].get(trial.key, {}).items()
        ]


def accepted_list() -> dict[str, str]:
    """The simulation's outcome for each mix in accepted.toml."""
    entries = tomllib.loads(Path(__file__).with_name("accepted.toml").read_text())["accepted"]
    mixes = [
        (text, mix_probes.trial(text), placement) for entry in entries for text, placement in entry["mixes"]
    ]
    with Simulation("cuda"):
        return {
            f"{text} {placement}": attempt(trial, "cuda", placement)[0] for text, trial, placement in mixes
        }


def _on_cpu(trial: MixTrial) -> Any:
    return attempt_on_cpu(trial)[1]


def _carrying_on(simulation: Simulation, trial: MixTrial, placement: str) -> Any:
    simulation.continue_on_mismatch = True
    _, result = attempt(trial, simulation.device, placement)
    simulation.continue_on_mismatch = False
    return result


def _compare(
    simulation: Simulation, name: str, trial: MixTrial, placement: str, real: str, expected: Any
) -> Comparison:
    simulated, result = attempt(trial, simulation.device, placement)
    if is_ok(real):
        grade = Grade.SAME_RESULT if simulated == real else Grade.OTHER_DEVICE
        grade = grade if is_ok(simulated) else Grade.FALSE_ALARM
    else:
        grade = Grade.SAME_ERROR if simulated == real else Grade.OTHER_ERROR
        grade = Grade.MISSED if is_ok(simulated) else grade
    values, gradients = expected
    agrees = bit_equal(result if is_ok(simulated) else _carrying_on(simulation, trial, placement), values)
    if is_ok(real) and gradients is not None:
        agrees &= bit_equal(_carrying_on(simulation, trial.differentiated(), placement), gradients)
    if grade is not Grade.FALSE_ALARM and not agrees:
        grade = Grade.OTHER_VALUES
    return Comparison(grade, f"{name} {placement}", real, simulated)


def bit_equal(result: Any, expected: Any) -> bool:
    try:
        got = [tensor.cpu() for tensor in tensors_of(result)]
        torch.testing.assert_close(got, list(tensors_of(expected)), rtol=0, atol=0, equal_nan=True)
    except AssertionError:
        return False
    return True


def main(*arguments: str) -> int:
    kind = arguments[-1]
    comparisons = [comparison for suite in SUITES for comparison in compare(kind, suite)]
    faults = {Grade.FALSE_ALARM, Grade.OTHER_VALUES}
    shown = set(Grade) - {Grade.SAME_ERROR, Grade.SAME_RESULT} if "-v" in arguments else faults
    for comparison in comparisons:
        if comparison.grade in shown:
            print(comparison.grade.name, comparison.mix, comparison.real, comparison.simulated, sep="\t")
    counts = Counter(comparison.grade for comparison in comparisons)
    print(f"{kind}, torch {torch.__version__}: {len(comparisons)} mixes")
    for grade in Grade:
        print(f"{counts[grade]:7} {grade.value}")
    refused = counts[Grade.SAME_ERROR] + counts[Grade.OTHER_ERROR]
    share = refused / (refused + counts[Grade.MISSED])
    print(f"Refused {share:.2%} of what the real device refuses.")
    listed = accepted_list() if kind == "cuda" else {}
    wrongly = [mix for mix, outcome in listed.items() if not is_ok(outcome)]
    if listed:
        print(f"Refused {len(wrongly)} of the {len(listed)} mixes in accepted.toml.", *wrongly, sep="\n  ")
    return int(share < _LEAST_REFUSED[kind] or any(counts[grade] for grade in faults) or bool(wrongly))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
