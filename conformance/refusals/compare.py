"""Holds the simulator against the recorded verdicts of CUDA: `python -m conformance.refusals.compare`."""

import argparse
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from conformance.mixes import isolation
from conformance.refusals import verdicts
from conformance.refusals.files import CAPABILITIES, USUAL
from conformance.refusals.samples import operations, samples_of
from conformance.refusals.survey import MOST_READ
from torchstray.devices.cards import CARDS
from torchstray.devices.simulation import Simulation

_REFUSED, _HELD_OUT = "refusals are refused", "held-out refusals are refused"
_WORDED = "refusals have CUDA's words"
_ACCEPTED = "calls that CUDA and the CPU accept are accepted"
_PAIRS = "pairs of operation and dtype that only CUDA has run, complex32 aside"
_TARGETS = {_REFUSED: 0.99, _HELD_OUT: 0.0, _WORDED: 0.0, _ACCEPTED: 1.0, _PAIRS: 0.9}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these operations")
    parser.add_argument("--quick", action="store_true", help="only where CUDA and the CPU differ")
    options = parser.parse_args()
    ops, tally = operations(), Counter[tuple[str, bool]]()
    for capability in CAPABILITIES:
        jobs = {
            (name, dtypes): recorded
            for (name, dtypes), recorded in verdicts.load(capability).items()
            if name in ops and name in (options.names or ops)
            if not options.quick
            or any(each.outcomes != ("ok", "ok") or not each.cpu_runs for each in recorded)
        }
        major, minor = map(int, capability.split("."))
        with Simulation("cuda", card=replace(CARDS["A100"], major=major, minor=minor)):
            work = [(ops[name], dtypes, recorded) for (name, dtypes), recorded in jobs.items()]
            for job, results in zip(jobs, isolation.results(lambda job: [*_judge(*job)], work), strict=True):
                results = [(_ACCEPTED, False, "crash")] if results is None else results
                tally.update((what, is_right) for what, is_right, _ in results)
                if wrong := [text for what, is_right, text in results if not is_right and _TARGETS[what]]:
                    print(*job, "" if capability == USUAL else capability, wrong[0][:200], flush=True)
    shares = {}
    for what in _TARGETS:
        right, total = tally[what, True], tally[what, True] + tally[what, False]
        shares[what] = right / total if total else 1.0
        print(f"{right} of {total} ({shares[what]:.1%}) {what}")
    return int(not tally or any(shares[what] < target for what, target in _TARGETS.items()))


def _judge(op: Any, dtypes: str, recorded: list[verdicts.Verdict]) -> Iterator[tuple[str, bool, str]]:
    """What was tested, whether the simulator is right, and what it did."""
    samples, only_cuda = {sample.key: sample for sample in samples_of(op, dtypes, MOST_READ)}, []
    for verdict in (each for each in recorded if each.key in samples):
        sample = samples[verdict.key]
        for is_deterministic, expected in enumerate(verdict.outcomes):
            if expected is None or (is_deterministic and expected == verdict.outcomes[0] != "ok"):
                continue
            outcome = sample.attempt("cuda", bool(is_deterministic))
            if expected != "ok":
                yield _REFUSED, outcome != "ok", f"accepted, but {expected}"
                yield from [(_HELD_OUT, outcome != "ok", "")] * verdict.is_held_out
                yield _WORDED, _words(expected).startswith(_words(outcome)), f"{outcome}, not {expected}"
            elif not verdict.cpu_runs:
                only_cuda += [outcome] * (not is_deterministic)
            elif outcome == "ok" or sample.attempt("cpu", bool(is_deterministic)) == "ok":
                yield _ACCEPTED, outcome == "ok", f"FALSE ALARM: {outcome}"
    takes_all = all(verdict.outcomes[0] == "ok" for verdict in recorded)
    if only_cuda and takes_all and dtypes != "complex32" and "+" not in dtypes:
        failures = [outcome for outcome in only_cuda if outcome != "ok"]
        yield _PAIRS, not failures, f"does not run: {failures[:1]}"


def _words(outcome: str) -> str:
    """Without the type, which differs between versions of torch."""
    return outcome.partition(": ")[2] or outcome


if __name__ == "__main__":
    sys.exit(main())
