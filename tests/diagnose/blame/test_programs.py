"""Small programs in the style of bug reports, from programs.txt. Each has one fault.

`# <-` marks a line that may be blamed. Code after the mark replaces its line in the mended twin, as does code
after `# +`.
"""

import re
from pathlib import Path

import pytest

from tests.inline_programs import PRELUDE, pasted

SET_UP = """\
import io
import numpy as np
from torch.utils.data import DataLoader, TensorDataset
device = torch.device("cuda")
net = nn.Linear(4, 4)
data = TensorDataset(torch.randn(8, 4), torch.arange(8) % 4)
loader = DataLoader(data, 4)
"""
PROGRAMS = dict(
    re.findall(r"=== (.*)\n((?:(?!=== ).*\n)*)", Path(__file__).with_name("programs.txt").read_text())
)


@pytest.fixture(params=PROGRAMS)
def program(request):
    """Its source, and how many GPUs it needs."""
    return SET_UP + PROGRAMS[request.param], 2 if "GPU" in request.param else 1


def test_one_error_on_the_line_with_help_that_removes_it(program, run):
    source, gpus = program
    (finding,) = run(source, gpus=gpus).report.at_least("warning")
    assert "# <-" in (PRELUDE + source).splitlines()[finding.line - 1], finding
    mended = run(pasted(source, finding), gpus=gpus)
    assert (mended.status, list(mended.report.at_least("warning"))) == (0, []), finding.help


@pytest.mark.slow
def test_the_twin_is_silent(program, run):
    source, gpus = program
    twin = run(re.sub(r"(?m)^( *).*  # (?:<-|\+) (.*)$", r"\1\2", source), gpus=gpus)
    assert (twin.status, list(twin.report.at_least("warning"))) == (0, [])
