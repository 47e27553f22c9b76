"""Each program in `programs.txt` fails on the device. After `--fix` it runs clean, and prints the same."""

import re
from pathlib import Path

import pytest

QUICK = {
    "unmoved_batch": "features, labels = features.to(device), labels.to(device)",
    "numpy_metrics": "model(x).squeeze(1).cpu().numpy()",
    "optimizer_state_before_move": "model.to(device)\nopt.load_state_dict(state)",
}
"""Those that CI runs, with the edit that a reviewer would expect."""


def programs():
    _, *parts = re.split(r"(?m)^### (.*)\n", Path(__file__).with_name("programs.txt").read_text())
    for title, body in zip(parts[::2], parts[1::2], strict=True):
        name, *flags = title.split()
        yield pytest.param(name, flags, body, id=name, marks=() if name in QUICK else pytest.mark.slow)


@pytest.mark.parametrize(("name", "flags", "body"), list(programs()))
def test_a_fixed_program_runs_clean_and_prints_the_same(project, name, flags, body):
    script = project.write(body)
    before = project.on_the_cpu()
    unsafe = [] if name in QUICK else ["--unsafe-fixes"]
    result = project.torchstray("run", "--fix", *unsafe, *flags, "--fail-on", "warning", "train.py")
    assert (result.status, "Fixed" in result.stderr) == (0, True), result.stderr
    assert QUICK.get(name, "") in script.read_text()
    after = project.on_the_cpu()
    assert (before.status, after.status, after.stdout) == (0, 0, before.stdout)
