"""Holds the memory model against the recorded peaks: `python -m conformance.memory.compare [--tuning]`."""

import argparse
import json
import sys

import torch._dynamo  # noqa: F401 - Optimizers import it, and each child would pay again.

from conformance.memory.cases import CASES
from conformance.memory.record import RECORDED, in_a_child
from torchstray.devices.cards import CARDS
from torchstray.devices.hollow import hollow_tensors
from torchstray.devices.simulation import Simulation
from torchstray.report.memory import ALLOCATED_ERROR, RESERVED_ERROR
from torchstray.selfcheck.memory_workloads import peaks_of

LIMITS = {"allocated": ALLOCATED_ERROR, "reserved": RESERVED_ERROR}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tuning", action="store_true", help="leave out the workloads that are kept aside")
    groups = {"tuned on": False} | ({} if parser.parse_args().tuning else {"kept aside": True})
    recorded = json.loads(RECORDED.read_text())["peaks"]
    is_right = True
    for title, is_kept_aside in groups.items():
        chosen = {name: case for name, case in CASES.items() if case.is_kept_aside == is_kept_aside}
        rows = [_compare(name, case, recorded[name]) for name, case in chosen.items()]
        for key, limit in LIMITS.items():
            errors = [abs(row[key]) for row in rows]
            within = sum(error <= limit for error in errors)
            print(
                f"{title}, {key}: {within} of {len(errors)} within {limit:.0%}; "
                f"mean error {sum(errors) / len(errors):.2%}, worst {max(errors):.2%}"
            )
            is_right &= within == len(errors)
    return int(not is_right)


def _compare(name, case, recorded):
    peaks = in_a_child(_simulate, case) or dict.fromkeys(LIMITS, 0)
    errors = {key: peaks[key] / recorded[key] - 1 for key in LIMITS}
    print(f"  {name:40}", *(f"{key} {error:+7.2%}" for key, error in errors.items()), flush=True)
    return errors


def _simulate(case):
    with Simulation(card=CARDS[case.gpu_model], continue_on_mismatch=True), hollow_tensors():
        return peaks_of(case.workload)


if __name__ == "__main__":
    sys.exit(main())
