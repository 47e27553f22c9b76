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


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_error_on_the_line_and_none_once_mended(name, run):
    source, gpus = SET_UP + PROGRAMS[name], 2 if "GPU" in name else 1
    (finding,) = run(source, gpus=gpus).report.at_least("warning")
    assert "# <-" in (PRELUDE + source).splitlines()[finding.line - 1], finding
    twin = re.sub(r"(?m)^( *).*  # (?:<-|\+) (.*)$", r"\1\2", source)
    for mended in (twin, pasted(source, finding)):
        outcome = run(mended, gpus=gpus)
        assert (outcome.status, list(outcome.report.at_least("warning"))) == (0, []), finding.help
