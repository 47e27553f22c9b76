import json
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from torchstray.cli import main
from torchstray.report.finding import Location
from torchstray.running import Program, RunOptions, run_program

MODEL = """\
import torch
class Penalty(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.identity = torch.eye(2)
    def forward(self, x):
        return x - self.identity"""
USE = "model = Penalty().cuda()\n%time loss = model(torch.ones(2, 2).cuda())\ndisplay(loss.device.type)"


@pytest.fixture
def notebook(tmp_path):
    def notebook(*sources):
        cells = [{"cell_type": "code", "source": source.splitlines(keepends=True)} for source in sources]
        path = tmp_path / "tour.ipynb"
        path.write_text(json.dumps({"cells": [{"cell_type": "markdown", "source": "# Tour"}, *cells]}))
        return str(path)

    return notebook


def test_findings_name_the_cell_and_show_its_line(notebook, capsys):
    path = notebook("", MODEL, USE)
    outcome = run_program(Program(path), RunOptions())
    (finding,) = outcome.report.findings
    assert (finding.location, finding.used_at) == (Location(path, 5, 3), Location(path, 7, 3))
    assert "tour.ipynb:cell 3:5\n    5 |         self.identity = torch.eye(2)\n" in str(outcome.report)
    assert (outcome.status, outcome.report.caveats, capsys.readouterr().out) == (0, (), "'cuda'\n")


def test_an_ignore_comment_in_a_cell_silences_its_finding(notebook):
    assert CliRunner().invoke(main, ["run", notebook(MODEL, USE)]).exit_code == 1
    ignored = MODEL.replace("eye(2)", "eye(2)  # torchstray: ignore[unregistered-tensor]")
    assert CliRunner().invoke(main, ["run", notebook(ignored, USE)]).exit_code == 0


def test_magics_and_shell_commands_are_skipped_and_listed(notebook, tmp_path, capsys):
    path = notebook(
        "%load_ext autoreload\nif True:\n    !touch made \\\n      too\nrest = (7\n  % 4)",
        "%%bash\ntouch made\n\ntouch again",
        "%%time\nprint(rest)",
    )
    outcome = run_program(Program(path), RunOptions())
    assert outcome.report.caveats == ("Skipped 3 magics or shell commands, at cell 2:1, cell 2:3, cell 3:1.",)
    assert capsys.readouterr().out == "3\n"
    assert not (tmp_path / "made").exists()


def test_cells_run_as_in_a_kernel(notebook, tmp_path, capsys):
    before = Path.cwd()
    path = notebook(
        "from __future__ import annotations\nimport asyncio, os",
        "def later(x: NotDefined): ...\nvalue = await asyncio.sleep(0, 'awaited')",
        "print(value, __name__, os.getcwd())",
    )
    assert run_program(Program(path), RunOptions()).status == 0
    assert capsys.readouterr().out == f"awaited __main__ {tmp_path}\n"
    assert Path.cwd() == before


@pytest.mark.parametrize("broken", ["x = 1\ny = x / 0", "x = 1\ny = x /"])
def test_a_failing_cell_ends_the_run_and_shows_its_line(notebook, capsys, monkeypatch, broken):
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    outcome = run_program(Program(notebook("print('first')", broken, "print('last')")), RunOptions())
    printed = capsys.readouterr()
    assert (outcome.status, printed.out) == (1, "first\n")
    assert 'tour.ipynb:cell 3", line 2' in printed.err
    assert "y = x /" in printed.err


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("{", "its JSON is broken"),
        ("[]", "not a notebook of format 4"),
        ('{"cells": []}', "no cell of Python"),
    ],
)
def test_what_is_no_notebook_is_refused(tmp_path, content, cause):
    path = tmp_path / "tour.ipynb"
    path.write_text(content)
    result = CliRunner().invoke(main, ["run", str(path)])
    assert result.exit_code == 2
    assert cause in result.output
