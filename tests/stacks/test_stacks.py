"""Each program has one stray, so one run shows both that it is blamed and that nothing else is."""

import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).with_name("programs")
VISION = Path(sys.prefix, "vision")
"""Where `make test` puts timm and torchvision, apart, since transformers would trip over that torchvision."""


def run_stack(launch, name, *options, path=None):
    if not (find_spec(name) or PathFinder.find_spec(name, [str(path)])):
        pytest.skip(f"{name} is not installed")
    run = launch.run(*options, PROGRAMS / f"with_{name}.py", path=path)
    assert run.blamed == [("unregistered-tensor", "the stray")], run.stderr
    assert "Traceback" not in run.stderr
    assert Path(run.findings[0]["used_at"]["file"]).parent == PROGRAMS
    return run


def test_transformers(launch):
    run = run_stack(launch, "transformers")
    assert run.stdout.count("generated on cuda:0") == 2
    assert "trained on cuda:0" in run.stdout
    assert run.caveats == []


def test_lightning_which_starts_a_second_rank(launch):
    run = run_stack(launch, "lightning", "--gpus=2")
    assert all(f"trained on cuda:{rank}" in run.stdout for rank in (0, 1))
    assert "in 2 processes" in run.summary
    assert run.caveats == [
        "NCCL's collectives ran on gloo, over the loopback interface.",
        "Code that never ran is not listed for with_lightning.py, which a child process loaded before torch.",
    ]


def test_accelerate_with_compilers(launch):
    run = run_stack(launch, "accelerate")
    assert "trained on cuda:0" in run.stdout
    assert run.caveats == ["TorchScript ran eagerly.", "torch.compile ran eagerly."]


def test_timm(launch):
    run = run_stack(launch, "timm", path=VISION)
    assert run.stdout.count("trained on cuda:0") == 3
