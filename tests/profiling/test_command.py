import json

import pytest
from click.testing import CliRunner

from torchstray.cli import main

LOOP = (
    "import torch\nlayer = torch.nn.Linear(4, 4).cuda()\nfor _ in range(3): layer(torch.randn(2, 4).cuda())\n"
)


def test_a_notebooks_lines_are_in_its_cells(tmp_path):
    notebook, output = tmp_path / "tour.ipynb", tmp_path / "report.json"
    cells = [{"cell_type": "code", "source": line} for line in LOOP.splitlines()]
    notebook.write_text(json.dumps({"cells": cells}))
    flags = ["--profile", "--gpu-model", "t4", "--format", "json", "--output", str(output)]
    assert CliRunner().invoke(main, ["run", *flags, str(notebook)]).exit_code == 0
    profile = json.loads(output.read_text())["profile"]
    assert profile["steps"] == 3
    places = [(line["file"], line["cell"], line["line"], line["to_device"]) for line in profile["lines"]]
    assert places == [(str(notebook), 2, 1, 2), (str(notebook), 3, 1, 3)]


def test_a_childs_profile_is_shown_and_says_whose_it_is(profiled):
    profile = profiled(f"""
        import multiprocessing
        child = multiprocessing.get_context("fork").Process(target=exec, args=({LOOP!r}, {{}}))
        child.start()
        child.join()
    """).profile
    assert (profile.steps, profile.step.counts.flops) == (3, 64)
    assert "one child process alone" in profile.scope


@pytest.mark.parametrize("device", ["xla", "native"])
@pytest.mark.parametrize("flags", [["--profile"], ["--gpu-model", "T4"]])
def test_other_devices_are_refused(device, flags):
    result = CliRunner().invoke(main, ["run", "--device", device, *flags, "train.py"])
    assert result.exit_code == 2
    assert f"{flags[0]} describes a simulated CUDA device, so it needs --device cuda" in result.output
