"""Holds hollow tensors against real ones, on every operation and module that torch has sample inputs for.

    python -m conformance.hollow [WORD ...]    # only those whose name contains a word

Torch's samples are small, so here every float tensor of two elements or more is hollow. Each sample runs
with real values and then with hollow ones. Outputs and gradients must have the same device, dtype and shape,
and a contiguous one must stay so, since a `view` of it would otherwise fail.
"""

import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from conformance.one_device import MixTrial, Subject, subjects, tensors
from torchstray.compat.patching import Patch, patched
from torchstray.devices.hollow import hollow_tensors, hook, pages, ranges, skipping, special_cases, stand_ins
from torchstray.devices.simulation import Simulation

SAMPLES = 3
SHAPED_BY_VALUES = ("nonzero", "argwhere", "unique", "masked_select", "bincount", "one_hot", "lstsq")
# Meta kernels follow CUDA, which keeps other statistics than the CPU, and lays some results out differently.
UNLIKE_THE_CPU = ("native_batch_norm", "_lowrank", "fft.")
# It checks the values of its window, which is hollow only here.
LEFT_OUT = ("istft",)


@contextmanager
def all_hollow() -> Iterator[None]:
    reason = "The samples are small."
    modules = (hook, pages, ranges, skipping, special_cases, stand_ins)
    limits = [
        *(Patch(module, "LARGE", 2, reason) for module in modules),
        Patch(hook, "_MOST_REAL_FLOATS", 1, reason),
    ]
    with patched(limits), Simulation("cuda"), hollow_tensors():
        yield


def layouts(trial: MixTrial) -> list[tuple[Any, ...]]:
    return [
        (
            str(each.device),
            each.dtype,
            tuple(each.shape),
            each.layout is torch.strided and each.is_contiguous(),
        )
        for each in tensors(trial("cuda"))
        if not each.is_nested
    ]


def differences(subject: Subject) -> Iterator[str | None]:
    """For each sample that runs with real values: how the hollow run differs, or None."""
    expected = []
    with Simulation("cuda"):
        trials = list(subject.trials())
        for trial in trials:
            try:
                expected.append(layouts(trial))
            except Exception:
                expected.append(None)
    only_types = any(word in subject.name for word in SHAPED_BY_VALUES + UNLIKE_THE_CPU)
    with all_hollow():
        for trial, real in zip(trials, expected, strict=True):
            if real is None:
                continue
            try:
                found = layouts(trial)
            except Exception as error:
                yield f"{type(error).__name__}: {str(error)[:150]}"
                continue
            agree = len(found) == len(real) and all(
                ours[:2] == theirs[:2] and (only_types or (ours[2] == theirs[2] and ours[3] >= theirs[3]))
                for ours, theirs in zip(found, real, strict=True)
            )
            yield None if agree else f"{found} in place of {real}"


def main() -> int:
    warnings.simplefilter("ignore")
    counts: Counter[bool] = Counter()
    for subject in subjects(SAMPLES):
        if subject.name in LEFT_OUT or not any(word in subject.name for word in sys.argv[1:] or [""]):
            continue
        found = list(differences(subject))
        counts.update(each is None for each in found)
        if difference := next(filter(None, found), None):
            print(f"{subject.kind} {subject.name}: {difference}", flush=True)
    print(f"{counts[True]} of {counts.total()} samples agree.")
    return int(counts[False] > 0)


if __name__ == "__main__":
    sys.exit(main())
