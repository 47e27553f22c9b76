"""Programs run on a real second device. A comment such as `# stale-cache table` marks the line to blame."""

import re
import textwrap

import pytest

from tests.inline_programs import as_marked, run  # noqa: F401
from torchstray.postmortem import annotate
from torchstray.rules import Rule

PRELUDE = "import functools, torch\nimport torch.nn.functional as F\nfrom torch import nn\n"
MARK = re.compile(rf"# ({'|'.join(Rule)})(?: (\S+))?$")


@pytest.fixture
def xla(pytestconfig):
    if not pytestconfig.pluginmanager.has_plugin("torch_xla"):
        pytest.skip("test_on_real_xla runs it, in a process of its own")
    return "xla"


@pytest.fixture(params=["meta", "xla"])
def device(request):
    return request.getfixturevalue("xla") if request.param == "xla" else "meta"


@pytest.fixture
def error_of(tmp_path):
    def error_of(source, device="meta"):
        script = tmp_path / "train.py"
        script.write_text(PRELUDE + textwrap.dedent(source))
        namespace = {"__name__": "train", "device": device}
        with pytest.raises(Exception) as caught:  # noqa: PT011
            exec(compile(script.read_text(), script, "exec"), namespace)
        return caught.value.with_traceback(caught.tb.tb_next)

    return error_of


@pytest.fixture
def blamed_as_marked(error_of):
    def blamed_as_marked(source, device="meta"):
        lines = enumerate((PRELUDE + textwrap.dedent(source)).splitlines(), 1)
        marked = [(number, *mark.groups()) for number, line in lines if (mark := MARK.search(line))]
        error = error_of(source, device)
        findings = annotate(error)
        assert [(f.line, f.rule, f.path) for f in findings] == marked, (error, vars(error))
        return findings

    return blamed_as_marked
