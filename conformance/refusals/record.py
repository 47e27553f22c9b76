"""Surveys OpInfo on the null driver, for each compute capability: `python -m conformance.refusals.record`.

The surveys go to .cache/refusals/. `conformance.refusals.derive` makes the committed files from them.
"""

import argparse
import json
import os
import sys
import warnings
from typing import Any
from unittest import mock

import torch

from conformance import null_driver
from conformance.mixes import isolation
from conformance.refusals import collectives
from conformance.refusals.files import CAPABILITIES, USUAL, read_survey, survey_file
from conformance.refusals.samples import DTYPES, operations
from conformance.refusals.survey import survey, survey_if_different
from torchstray.selfcheck.refusal_probes import PROBES, outcome_of


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capabilities", nargs="*", default=CAPABILITIES, help=f"{USUAL} must come first")
    parser.add_argument("--only", choices=("opinfo", "probes"), help="keep the other part as it is")
    options = parser.parse_args()
    if not null_driver.is_loaded():
        return null_driver.run_python(["-m", __spec__.name, *sys.argv[1:]])
    torch.backends.cuda.preferred_linalg_library("cusolver")
    # OpInfo starts CUDA if it sees one, and a forked worker could then not use it.
    with mock.patch("torch.cuda.is_available", return_value=False):
        ops = operations()
    warnings.filterwarnings("ignore", module="torch.cuda")  # This build of torch is not meant for a K80.
    _save(USUAL, "kernels", _without_cuda_kernel())
    for capability in options.capabilities:
        os.environ |= null_driver.environment(tuple(map(int, capability.split("."))))
        if options.only != "opinfo":
            probes = PROBES | (collectives.PROBES if capability == USUAL else {})
            outcomes = isolation.results(lambda probe: outcome_of(probe, "cuda"), list(probes.values()))
            _save(capability, "probes", dict(zip(probes, outcomes, strict=True)))
        if options.only != "probes":
            _save(capability, "opinfo", _survey_all(ops, capability))
    return 0


def _survey_all(ops: dict[str, Any], capability: str) -> dict[str, Any]:
    """By operation and dtypes. None for a crash, and where a capability is like the usual one."""
    jobs = {f"{name} {dtypes}": (op, dtypes) for name, op in ops.items() for dtypes in DTYPES}
    if capability == USUAL:
        found = isolation.results(lambda job: survey(*job), list(jobs.values()))
        return dict(zip(jobs, found, strict=True))
    usual = read_survey(USUAL, "opinfo")
    names = [name for name in jobs if usual[name] and usual[name]["outcomes"]]
    found = isolation.results(lambda name: survey_if_different(*jobs[name], usual[name]["outcomes"]), names)
    return dict(zip(names, found, strict=True))


def _without_cuda_kernel() -> dict[str, bool]:
    """For each operator that has a kernel for the CPU: whether the dispatcher has none for CUDA."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return {
        name: not torch._C._dispatch_has_computed_kernel_for_dispatch_key(name, "CUDA")
        for name in sorted(torch._C._dispatch_get_all_op_names())
        if name.startswith(("aten::", "quantized::")) and has_kernel(name, "CPU")
    }


def _save(capability: str, part: str, found: dict[str, Any]) -> None:
    file = survey_file(capability, part)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps({"recorded_on": f"torch {torch.__version__}", "found": found}))
    print(f"{file}: {sum(map(bool, found.values()))} of {len(found)}", flush=True)


if __name__ == "__main__":
    sys.exit(main())
