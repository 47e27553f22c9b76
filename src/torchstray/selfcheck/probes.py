"""Every probe that applies to an accelerator, in one form: a name, and a function that gives an outcome."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from torchstray.device_names import DEVICES_WITH_CARDS
from torchstray.selfcheck import memory_workloads, mix_probes, move_probes, mps_probes, refusal_probes
from torchstray.selfcheck.accelerator import Accelerator
from torchstray.selfcheck.outcomes import Suite, describe_error, ok, unclear
from torchstray.selfcheck.trials import DEVICES, MixTrial, attempt, is_telling

Probe = Callable[[], str]
_Named = Iterator[tuple[str, Probe]]

_REFUSALS = {"cuda": refusal_probes.PROBES, "mps": mps_probes.PROBES | refusal_probes.PROBES}
"""The simulated XLA judges only mixes and moves."""


def probes_for(accelerator: Accelerator, suite: Suite) -> dict[str, Probe]:
    """No probe touches the device until it is called."""
    return dict(_SUITES[suite](accelerator))


def _mixes(accelerator: Accelerator) -> _Named:
    devices = DEVICES[accelerator.kind]
    for expression in mix_probes.groups():
        trial = mix_probes.trial(expression)
        for placement in dict.fromkeys([trial.unmixed, *trial.placements(accelerator.kind)]):
            if "e" not in placement or accelerator.count > 1:
                places = zip(trial.key.split(), placement, strict=True)
                name = f"{expression}  # {', '.join(f'{each} on {devices[at]}' for each, at in places)}"
                yield name, partial(_mix, trial, accelerator.kind, placement)


def _mix(trial: MixTrial, kind: str, placement: str) -> str:
    outcome, _ = attempt(trial, kind, placement)
    if placement == trial.unmixed or is_telling(outcome, attempt(trial, kind, trial.unmixed)[0]):
        return outcome
    return unclear("the call fails on one device too")


def _refusals(accelerator: Accelerator) -> _Named:
    for name, probe in _REFUSALS.get(accelerator.kind, {}).items():
        yield name, partial(refusal_probes.outcome_of, probe, accelerator.kind)


def _moves(accelerator: Accelerator) -> _Named:
    for name, question in move_probes.questions(accelerator.kind).items():
        yield name, partial(_answer, partial(question, accelerator.kind))


def _answer(question: Callable[[], object]) -> str:
    try:
        return ok(question())
    except Exception as error:
        return describe_error(error)


def _memory(accelerator: Accelerator) -> _Named:
    for name, workload in (
        memory_workloads.WORKLOADS.items() if accelerator.kind in DEVICES_WITH_CARDS else ()
    ):
        yield name, partial(_peaks, workload)


def _peaks(workload: memory_workloads.Workload) -> str:
    try:
        peaks = memory_workloads.peaks_of(workload)
    except torch.OutOfMemoryError:
        return unclear("the card has too little free memory")
    except Exception as error:
        return describe_error(error)
    return ok(peaks) if peaks["reserved"] else unclear("torch's caching allocator is switched off")


_SUITES = {Suite.MIXES: _mixes, Suite.REFUSALS: _refusals, Suite.MOVES: _moves, Suite.MEMORY: _memory}
