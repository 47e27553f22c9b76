"""Runs one operation of OpInfo in one dtype on the null driver, and on the CPU beside it."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from conformance.refusals.observing import OperatorLog
from conformance.refusals.samples import Sample, samples_of

MOST_READ = 60
_FEW_READ = 10
_FEW_KEPT, _MOST_KEPT = 3, 12
_THOROUGH = ("float32", "int64")
_CUDNN_REFUSED = "CUDNN_STATUS_NOT_INITIALIZED"


@dataclass
class Survey:
    outcomes: list[list[Any]] = field(default_factory=list)
    """A sample's key, whether it is held out, the CPU's outcome, CUDA's, and CUDA's if deterministic."""
    operators: list[list[Any]] = field(default_factory=list)
    """Where it ran, whether the CPU runs the whole sample, and an entry of `OperatorLog`."""


def survey(op: Any, dtypes: str) -> dict[str, Any]:
    """A few samples, and more of them if the CPU and CUDA disagree on one that is not held out."""
    found = _survey(_choose(op, dtypes, dtypes in _THOROUGH))
    disagree = any(
        not is_held_out and len({outcome == "ok" for outcome in outcomes}) > 1
        for _, is_held_out, *outcomes in found.outcomes
    )
    return asdict(_survey(_choose(op, dtypes, True)) if disagree and dtypes not in _THOROUGH else found)


def survey_if_different(op: Any, dtypes: str, usual: list[list[Any]]) -> dict[str, Any] | None:
    """A survey, unless a few samples do on this card what `usual`, the outcomes of another card, say."""
    known = {key: on_cuda for key, _, _, *on_cuda in usual}
    samples = [sample for sample in _choose(op, dtypes, False) if sample.key in known]
    return None if all(_on_cuda(sample) == known[sample.key] for sample in samples) else survey(op, dtypes)


def _choose(op: Any, dtypes: str, is_thorough: bool) -> list[Sample]:
    """One sample of each kind before a second of any, and those with several elements first."""
    kinds: dict[Any, list[Sample]] = {}
    read = {sample.key: sample for sample in samples_of(op, dtypes, MOST_READ if is_thorough else _FEW_READ)}
    for sample in read.values():
        kinds.setdefault(sample.kind, []).append(sample)
    ranked = [((turn, -kind[0]), sample) for kind, same in kinds.items() for turn, sample in enumerate(same)]
    ranked.sort(key=lambda pair: pair[0])
    return [sample for _, sample in ranked[: _MOST_KEPT if is_thorough else _FEW_KEPT]]


def _survey(samples: list[Sample]) -> Survey:
    found, entries = Survey(), set()
    for index, sample in enumerate(samples):
        is_held_out = index % 3 == 2
        on_cpu = sample.attempt("cpu")
        on_cuda = _on_cuda(sample)
        found.outcomes.append([sample.key, is_held_out, on_cpu, *on_cuda])
        if is_held_out:
            continue
        runs = [("cuda", False)] + [("cuda", True)] * (on_cuda[0] == "ok")
        runs += [("cpu", False)] * (on_cuda[0] == "ok" != on_cpu)
        for device, mode in runs:
            with OperatorLog() as log, torch.backends.cudnn.flags(enabled=False):
                sample.attempt(device, mode)
            where = "deterministic" if mode else device
            if on_cuda[mode] is not None:
                entries |= {(where, on_cpu == "ok", entry) for entry in log.entries}
    found.operators = [[where, cpu_runs, *json.loads(entry)] for where, cpu_runs, entry in sorted(entries)]
    return found


def _on_cuda(sample: Sample) -> list[str | None]:
    return [_on_null_driver(sample, is_deterministic) for is_deterministic in (False, True)]


def _on_null_driver(sample: Sample, is_deterministic: bool) -> str | None:
    """cuDNN cannot start. torch's own kernel can show that such a call runs, but not that it is refused."""
    outcome = sample.attempt("cuda", is_deterministic)
    if _CUDNN_REFUSED not in outcome:
        return outcome
    with torch.backends.cudnn.flags(enabled=False):
        return "ok" if sample.attempt("cuda", is_deterministic) == "ok" else None
