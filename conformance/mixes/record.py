"""Records what a real backend does with each mix: `python -m conformance.mixes.record cuda|xla`."""

import argparse
import os
import re
import sys
from importlib.metadata import version
from unittest import mock

import torch

from conformance import null_driver
from conformance.mixes import isolation, opinfo, verdicts
from torchstray.selfcheck import mix_probes
from torchstray.selfcheck.trials import MixTrial, attempt, is_telling

SUITES = {"everyday": mix_probes, "opinfo": opinfo}
_CUDNN_REFUSED = "CUDNN_STATUS_NOT_INITIALIZED"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=("cuda", "xla"))
    parser.add_argument("--suite", choices=SUITES, action="append")
    parser.add_argument(
        "--check", action="store_true", help="write nothing; fail if a recorded verdict is wrong"
    )
    options = parser.parse_args()
    kind = options.kind
    if kind == "cuda":
        if not null_driver.is_loaded():
            return null_driver.run_python(["-m", __spec__.name, *sys.argv[1:]])
        torch.backends.cuda.preferred_linalg_library("cusolver")
    package = "torch" if kind == "cuda" else "torch-xla"
    stale = []
    suites = {suite: _trials(suite) for suite in options.suite or SUITES}
    if kind == "xla":
        start_xla()
    for suite, trials in suites.items():
        found = _record(kind, trials)
        if options.check:
            recorded = verdicts.load(f"{kind}_{suite}")
            stale += [group for group in found | recorded if found.get(group) != recorded.get(group)]
        else:
            verdicts.save(f"{kind}_{suite}", f"{package} {version(package)}", found)
    if stale:
        print("The real backend now differs from the recording in:", *stale, sep="\n  ")
    return int(bool(stale))


def _trials(suite: str) -> list[tuple[str, MixTrial]]:
    # OpInfo starts CUDA if it sees one, and a forked worker could then not use it.
    with mock.patch("torch.cuda.is_available", return_value=False):
        return [(group, trial) for group, make in SUITES[suite].groups().items() for trial in make()]


def _record(kind: str, trials: list[tuple[str, MixTrial]]) -> verdicts.Verdicts:
    jobs = [(trial, mix) for _, trial in trials for mix in [trial.unmixed, *trial.placements(kind)]]
    outcomes = isolation.results(lambda job: _outcome(kind, *job), jobs)
    found: verdicts.Verdicts = {}
    for group, trial in trials:
        control = next(outcomes)
        mixes = {mix: next(outcomes) for mix in trial.placements(kind)}
        if telling := {mix: outcome for mix, outcome in mixes.items() if is_telling(outcome, control)}:
            found.setdefault(group, {})[trial.key] = telling
    kept = sum(len(mixes) for group in found.values() for mixes in group.values())
    print(f"{kind}: a verdict on {kept} of {len(jobs) - len(trials)} mixes")
    return found


def start_xla() -> None:
    """Its runtime does not survive a fork, so no torch call may come between this and one."""
    # Without these it looks for a TPU, and asks a cloud's metadata server for one.
    os.environ |= {"PJRT_DEVICE": "CPU", "TPU_SKIP_MDS_QUERY": "1"}
    import torch_xla  # noqa: F401


def _outcome(kind: str, trial: MixTrial, placement: str) -> str:
    outcome, _ = attempt(trial, kind, placement)
    if _CUDNN_REFUSED in outcome:
        # Every check before cuDNN has passed. torch's own kernel gives the rest of the answer.
        with torch.backends.cudnn.flags(enabled=False):
            outcome, _ = attempt(trial, kind, placement)
    return re.sub(r"\S+\.(cpp|h):\d+ : ", "", outcome)


if __name__ == "__main__":
    sys.exit(main())
