import ast
import json
import textwrap

import pytest

from torchstray.lint.files import ipython
from torchstray.lint.files.diff import unified_diff

MODEL = """\
%%time
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        !echo é
        self.eye = torch.eye(4
            % 5)
    def forward(self, x):
        return x @ self.eye"""
OUTPUT = {"output_type": "stream", "name": "stdout", "text": ["größe\n"]}


def notebook(*cells, language="python"):
    def cell(text):
        if text.startswith("# Title"):
            return {"cell_type": "markdown", "metadata": {}, "source": text}
        return {"cell_type": "code", "outputs": [OUTPUT], "source": text.splitlines(keepends=True)}

    return {"cells": [*map(cell, cells)], "metadata": {"kernelspec": {"language": language}}, "nbformat": 4}


TOUR = notebook(
    "# Title\nnot python (",
    "%matplotlib inline\n!pip install \\\n  torch's\nimport torch\n"
    "files = !ls\ntorch.eye?\nfrom torch import nn",
    "%%bash\nls -l | grep 'x",
    "pip install timm",
    "for i in range(2):\n    !echo $i\nawait thing()",
    MODEL,
)


def test_findings_are_by_cell(lint):
    (finding,) = lint(json.dumps(TOUR).encode(), "tour.ipynb").findings
    assert (finding.cell, finding.line, finding.path) == (6, 6, "Net.eye")
    assert (finding.used_at.cell, finding.used_at.line) == (6, 9)


@pytest.mark.parametrize(
    "dump",
    [
        lambda document: json.dumps(document, indent=1, ensure_ascii=False) + "\n",
        lambda document: json.dumps(document, indent=2).replace("\n", "\r\n"),
        lambda document: json.dumps(document, separators=(",", ":")),
        lambda document: (
            json.dumps(document).replace("größe", "").replace("|", "\\u007C").replace("@", "\\u0040")
        ),
        lambda document: "\ufeff" + json.dumps(document, ensure_ascii=False),
    ],
    ids=["jupyter", "windows", "colab", "escapes", "bom"],
)
def test_fix_changes_nothing_but_the_source(dump, lint):
    expected = dump(TOUR).replace("self.eye = ", 'self.register_buffer(\\"eye\\", ')
    expected = expected.replace("% 5)", "% 5), persistent=False)")
    assert lint(dump(TOUR).encode(), "tour.ipynb").fixed() == expected.encode()


def test_diff_names_the_cell(lint):
    before = json.dumps(TOUR).encode()
    diff = unified_diff("tour.ipynb", before, lint(before, "tour.ipynb").fixed()).decode()
    assert diff.startswith("--- tour.ipynb:cell 6\n")
    assert "\n-        self.eye = torch.eye(4\n" in diff


def test_other_languages_are_skipped(lint):
    assert not lint(json.dumps(notebook("x <- c(1", language="R")).encode(), "r.ipynb").checker.problems


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ('{"cells": [', "JSON is broken"),
        ("[]", "not a notebook"),
        ('{"worksheets": []}', "not a notebook"),
        ('{"cells": [{"cell_type": "code", "source": [1]}]}', "not a notebook"),
        (json.dumps(notebook("x = 1", "y = 1\ndef f(:")), "cell 2, line 2"),
    ],
)
def test_broken_notebook(content, reason, lint):
    (problem,) = lint(content.encode(), "tour.ipynb").checker.problems.values()
    assert reason in problem


@pytest.mark.parametrize(
    "cell",
    [
        " !nvidia-smi",
        "\n\n  x = 1\n  if x:\n      !ls (\n",
        ">>> for i in range(2):\n...     print(i)",
        "In [3]: if 1:\n   ...:     pass",
        "\n  %%bash\n  echo it's",
        "%%capture out\n  !pip install x\n  y = 1",
        "d['a'], (b, c) = %sx ls\nx = '''\n!not a command'''",
        ",print a b\n;print a b\n/print 1\n??len\nd[0].keys?\n*int*?",
        "%time for i in range(2): pass\n%time\n%time !ls",
        "env A=b",
        "cd ..",
        "ls = 1\nrun if ls else ls\n%ls",
    ],
)
def test_whatever_ipython_runs_is_read(cell, lint):
    linted = lint(
        json.dumps(notebook(cell, "import torch\nfrom torch import nn", MODEL)).encode(), "tour.ipynb"
    )
    assert (linted.checker.problems, [each.cell for each in linted.findings]) == ({}, [3])


def test_a_bad_cell_does_not_lose_the_others(lint):
    cells = notebook("import torch\nfrom torch import nn", "def f(:", MODEL, "a b")
    linted = lint(json.dumps(cells).encode(), "tour.ipynb")
    assert [each.cell for each in linted.findings] == [3]
    assert linted.checker.problems[linted.path].endswith("That cell was left out, and so were 1 more")


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("margin", ["", "  ", "\t"])
def test_fix_that_adds_lines_to_an_indented_cell(margin, indent, lint):
    def saved(text):
        return json.dumps(notebook(textwrap.indent(text, margin)), indent=indent).encode()

    text = "import torch\n%time from torch import nn\nclass Net(nn.Module):\n    def __init__(self):\n"
    text += "        super().__init__()\n        self.rows = [torch.ones(4)]\n"
    text += "    def forward(self, x):\n        return x + self.rows[0]"
    fixed = lint(text.replace("%time ", "")).fixed().decode().replace("from", "%time from")
    assert "@property" in fixed
    assert lint(saved(text), "tour.ipynb").fixed() == saved(fixed)


def test_a_cell_is_parsed_twice_however_many_commands_it_has(monkeypatch):
    parsed, parse = [], ast.parse
    monkeypatch.setattr(ipython.ast, "parse", lambda text: parsed.append(text) or parse(text))
    assert len(ipython.as_python("!wget x\n" * 2000).skipped) == 2000
    assert len(parsed) == 2
