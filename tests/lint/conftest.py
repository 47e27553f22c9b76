import textwrap

import pytest

from torchstray.lint.files.workspace import Workspace
from torchstray.lint.runner import Checker
from torchstray.report.finding import FixSafety, Severity


class Linted:
    """Files that exist only in memory, checked as the command would check them."""

    def __init__(self, folder, content, name):
        self.path = str(folder / name)
        content = content if isinstance(content, bytes) else textwrap.dedent(content).encode()
        self.checker = Checker([self.path], Workspace({self.path: content}))
        self.checker.check()

    @property
    def everything(self):
        return [each.finding for each in self.checker.diagnostics]

    @property
    def findings(self):
        return [finding for finding in self.everything if finding.severity is not Severity.NOTE]

    def fixed(self, unsafe=True):
        self.checker.fix(lambda: lambda finding: unsafe or finding.fix is FixSafety.SAFE)
        assert not self.checker.problems
        return self.checker.workspace.content(self.path)


@pytest.fixture
def lint(tmp_path):
    return lambda content, name="model.py": Linted(tmp_path, content, name)


@pytest.fixture
def check(tmp_path):
    def check(files, *named):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text))
        checker = Checker([str(tmp_path / name) for name in named or files], Workspace())
        checker.check()
        assert not checker.problems
        return checker

    return check
