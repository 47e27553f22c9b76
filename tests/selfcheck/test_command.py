"""`torchstray selfcheck`, with no accelerator. conformance/selfcheck.py runs it on real backends."""

import json

import pytest
from click.testing import CliRunner

from torchstray.cli import main
from torchstray.selfcheck.accelerator import Accelerator
from torchstray.selfcheck.outcomes import ProbeResult, Suite
from torchstray.selfcheck.results import Results

REFUSED = "RuntimeError: Expected all tensors to be on the same device"
CARD = Accelerator("cuda", "Some\nGPU", 1, {"major": 7, "minor": 5})


def selfcheck(*arguments):
    return CliRunner().invoke(main, ["selfcheck", *map(str, arguments)])


@pytest.fixture
def recording(tmp_path):
    def recording(real):
        file = tmp_path / "gpu.json"
        file.write_text(Results(CARD, {}, [ProbeResult(*key, real[key], "") for key in real]).to_json())
        return file

    return recording


def test_a_replay_reports_each_difference_and_writes_a_file(recording, tmp_path):
    real = {
        (Suite.MOVES, "deep_copy"): 'ok "cuda:0"',
        (Suite.MIXES, "x + y  # x on cpu, y on cuda:0"): REFUSED,
        (Suite.MIXES, "x + s  # x on cuda:0, s on cpu"): REFUSED,
        (Suite.MIXES, "x @ y  # x on cuda:0, y on cpu"): "ok cuda:0",
        (Suite.MIXES, "a probe of another release"): "ok",
    }
    result = selfcheck("--replay", recording(real), "--output", tmp_path / "new.json")
    assert result.exit_code == 1, result.output
    assert "refuses what the real device runs:\n  [mixes] x @ y " in result.stdout
    assert "does not refuse what the real device refuses:\n  [mixes] x + s " in result.stdout
    assert result.stdout.endswith("The simulator agrees with Some\\nGPU on 2 of 4 probes (50%).\n")
    grades = [each["grade"] for each in json.loads((tmp_path / "new.json").read_text())["probes"]]
    assert grades == ["same", "other-words", "missed", "false-alarm"]


@pytest.mark.slow
def test_with_no_accelerator_it_says_so(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    result = selfcheck("--device=cuda")
    assert (result.exit_code, "finds no cuda on this machine" in result.stderr) == (2, True)


@pytest.mark.parametrize("content", ["", "[]", '{"version": 1}', "\udcff"])
def test_a_file_that_is_no_recording(tmp_path, content):
    (tmp_path / "gpu.json").write_text(content, errors="surrogateescape")
    result = selfcheck("--replay", tmp_path / "gpu.json")
    assert (result.exit_code, result.stderr.startswith("Error: Cannot replay")) == (2, True)


def test_it_does_not_replace_a_program(tmp_path):
    (tmp_path / "train.py").write_text("pass")
    assert selfcheck("--output", tmp_path / "train.py").exit_code == 2
    assert (tmp_path / "train.py").read_text() == "pass"
