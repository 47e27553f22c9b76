"""The same source, saved in other ways, gives the same result. What cannot be read says why."""

import ast
import codecs

import pytest

from torchstray.lint.files import source

MODEL = """\
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        name = "é"; self.eye = torch.eye(4)  # größe
        self.rows = [torch.ones(4)]

    def forward(self, x):
        return x @ self.eye + self.rows[0]
"""
SAVED_AS = {
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "tabs": lambda text: text.replace("    ", "\t").encode(),
    "two spaces": lambda text: text.replace("    ", "  ").encode(),
    "latin-1": lambda text: text.replace("import torch", "# coding: latin-1\nimport torch").encode("latin-1"),
    "form feeds": lambda text: text.replace("\nclass", "\f\n\fclass").encode(),
    "separators in a string": lambda text: text.replace("é", "\u2028\x85😀").encode(),
    "no last line end": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_fix_is_that_of_the_clean_file_saved_the_same_way(save, lint):
    clean = lint(MODEL).fixed().decode()
    assert 'name = "é"; self.register_buffer("eye", torch.eye(4), persistent=False)  # größe' in clean
    assert [finding.path for finding in lint(save(MODEL)).findings] == ["Net.eye", "Net.rows"]
    assert lint(save(MODEL)).fixed() == save(clean)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"x = 1\ndef f(:\n", "cannot parse line 2"),
        (b"\x89PNG\0\0", "binary"),
        (MODEL.encode("utf-16"), "UTF-16"),
        (MODEL.encode("latin-1"), "cannot be decoded"),
        (b"# coding: klingon\n", "cannot be decoded"),
        (b"# coding: hex\n", "cannot be decoded"),
        (b"x = " + b"(" * 5000 + b")" * 5000, "cannot parse line 1"),
        (b"x = " + b"-" * 100_000 + b"1", "nested too deeply"),
        (MODEL.encode() + b"    def f(self, x): return x" + b" + x" * 900, "nested too deeply"),
    ],
    ids=range(9),
)
def test_unusable_file_gives_one_line(content, reason, lint):
    linted = lint(content)
    (problem,) = linted.checker.problems.values()
    assert reason in problem
    assert "\n" not in problem
    assert not linted.everything


def test_source_over_the_limit(lint):
    linted = lint(b"#" * (source.MAX_SOURCE_CHARACTERS + 1))
    assert list(linted.checker.problems.values()) == ["it has more than 5,000,000 characters of source"]


def test_file_that_changed_since_it_was_checked_is_not_fixed(lint):
    linted = lint(MODEL)
    newer = linted.checker.workspace.pending[linted.path] = b"# new\n" + MODEL.encode()
    linted.checker.fix(lambda: lambda finding: True)
    assert linted.checker.workspace.content(linted.path) == newer
    assert "changed while it was checked" in linted.checker.problems[linted.path]


@pytest.mark.parametrize("row", ["1.5e-3,", "(1, [-2, None]),\n", "{'é': \"a, ]\", 'b': b''},  # (\n"])
def test_long_table_is_not_parsed_and_the_rest_of_its_line_is_fixed(row, lint):
    text = MODEL.replace('"é"', f"[{row * 25_000}]")
    assert sum(1 for _ in ast.walk(source.Source("model.py", text).parse())) < 200
    assert lint(text.encode()).fixed().decode() == lint(MODEL).fixed().decode().replace(
        '"é"', f"[{row * 25_000}]"
    )


def test_long_table_with_code_in_it_is_read():
    tree = source.Source("table.py", f"x = [{'1, ' * 25_000}f(2)]").parse()
    assert len(tree.body[0].value.elts) == 25_001
    with pytest.raises(source.UnusableFileError, match="500,000 commas"):
        source.Source("table.py", f"x = [{'a,' * 500_001}]").parse()
