"""Runs `torchstray selfcheck` on a real backend: `python -m conformance.selfcheck cuda|xla [OPTIONS]`.

CUDA runs on the null driver. The outcomes are then replayed against a copy of torchstray in which one rule is
broken, and selfcheck has to report the probe of that rule.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import torchstray
from conformance import null_driver
from torchstray.selfcheck.outcomes import OUT_OF_TIME, Grade, Suite
from torchstray.selfcheck.results import Results

_COMMAND = ["-m", "torchstray", "selfcheck"]
_LEAST_AGREEMENT = {"cuda": 0.99, "xla": 0.97}


@dataclass(frozen=True)
class Breakage:
    file: str
    right: str
    wrong: str
    probe: str
    """One that must then differ."""


_BREAKAGES = {
    "cuda": [
        Breakage(
            "devices/mixing/cuda.py",
            '"where": checks.where',
            '"where": follow_first',
            "torch.where(mask, x, y)  # mask on cuda:0, x on cpu, y on cuda:0",
        ),
        Breakage(
            "devices/cuda/memory/allocator.py", "_SMALLEST_BLOCK = 512", "_SMALLEST_BLOCK = 2**26", "SGD"
        ),
    ],
    "xla": [
        Breakage(
            "devices/xla/measured.json",
            '"mm": {"self": 3, "mat2": 3}',
            '"mm": {}',
            "x @ y  # x on cpu, y on xla:0",
        )
    ],
}


def main(kind: str, *options: str) -> int:
    with tempfile.TemporaryDirectory() as folder:
        results = (_on_null_driver if kind == "cuda" else _on_xla)(
            Path(folder, "real.json"), [*_COMMAND, *options]
        )
        checks = {
            "it ends in time": all(
                OUT_OF_TIME not in (each.real, each.simulated) for each in results.comparisons
            ),
            "it agrees": len(results.differences) <= (1 - _LEAST_AGREEMENT[kind]) * len(results.compared),
            "it has no false alarm": all(each.grade is not Grade.FALSE_ALARM for each in results.differences),
            "it reports each broken rule": is_each_breakage_reported(results, Path(folder)),
        }
    for name, holds in checks.items():
        print(f"selfcheck on {kind}: {name}: {'yes' if holds else 'NO'}")
    return int(not all(checks.values()))


def _on_xla(file: Path, command: list[str]) -> Results:
    # Without these torch-xla looks for a TPU.
    environment = os.environ | {"PJRT_DEVICE": "CPU", "TPU_SKIP_MDS_QUERY": "1"}
    subprocess.run([sys.executable, *command, "--device=xla", f"--output={file}"], env=environment)
    return Results.from_json(file.read_text())


def _on_null_driver(file: Path, command: list[str]) -> Results:
    """The driver either gives tensors of zeros or measures memory, so that takes two runs."""
    comparisons = []
    for suites in (set(Suite) - {Suite.MEMORY}, {Suite.MEMORY}):
        options = ["--device=cuda", f"--output={file}", *(f"--only={suite}" for suite in suites)]
        null_driver.run_python([*command, *options], measures_memory=Suite.MEMORY in suites)
        results = Results.from_json(file.read_text())
        comparisons += results.comparisons
        file.unlink()
    return replace(results, comparisons=comparisons)


def is_each_breakage_reported(results: Results, folder: Path) -> bool:
    breakages = _BREAKAGES[results.accelerator.kind]
    package = shutil.copytree(Path(torchstray.__file__).parent, folder / "torchstray")
    for breakage in breakages:
        source = (package / breakage.file).read_text()
        assert breakage.right in source, f"{breakage.file} has changed: choose another rule to break."
        (package / breakage.file).write_text(source.replace(breakage.right, breakage.wrong))
    probes = {breakage.probe for breakage in breakages}
    agreed = [each for each in results.compared if each.probe in probes and not each.grade.is_difference]
    before, after = folder / "before.json", folder / "after.json"
    before.write_text(replace(results, comparisons=agreed).to_json())
    print("With rules broken on purpose:", flush=True)
    command = [sys.executable, *_COMMAND, f"--replay={before}", f"--output={after}"]
    status = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(folder)}).returncode
    return status == 1 and {each.probe for each in Results.from_json(after.read_text()).differences} == probes


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
