import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from torchstray.cli import main

MODEL = """\
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.eye = torch.eye(4)
        self.gain = torch.ones(4, requires_grad=True)

    def forward(self, x):
        return x @ self.eye * self.gain
"""
SAFE = MODEL.replace("self.eye = torch.eye(4)", 'self.register_buffer("eye", torch.eye(4), persistent=False)')
FIXED = SAFE.replace("torch.ones(4, requires_grad=True)", "nn.Parameter(torch.ones(4, requires_grad=True))")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("model.py", MODEL)


def write(name, text=MODEL):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def check(*words, stdin=None):
    return CliRunner().invoke(main, ["check", *words], input=stdin, catch_exceptions=False)


def files_blamed(*words):
    findings = json.loads(check("--format", "json", *words).stdout)["findings"]
    return sorted({os.path.relpath(finding["file"]) for finding in findings})


def test_reports_and_changes_nothing():
    result = check()
    assert result.exit_code == 1
    assert "error[unregistered-tensor]: `eye` is a tensor in a plain attribute" in result.stdout
    assert "--> model.py:8" in result.stdout
    assert "used at model.py:12" in result.stdout
    assert Path("model.py").read_text() == MODEL


def test_fix_then_unsafe_fixes():
    Path("model.py").chmod(0o751)
    result = check("--fix")
    assert (result.exit_code, Path("model.py").read_text()) == (1, SAFE)
    assert "Fixed 1 finding in 1 file." in result.stdout
    assert "starts to train" in " ".join(result.stdout.split())
    assert (check("--fix", "--unsafe-fixes").exit_code, Path("model.py").read_text()) == (0, FIXED)
    assert Path("model.py").stat().st_mode & 0o777 == 0o751


def test_fix_writes_through_a_link():
    Path("link.py").symlink_to("model.py")
    check("--fix", "link.py")
    assert Path("link.py").is_symlink()
    assert Path("model.py").read_text() == SAFE


def test_fix_that_cannot_be_written_is_still_reported(monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_, **__: False)
    result = check("--fix")
    assert result.exit_code == 2
    assert "model.py: its fixes could not be written: it is read-only." in result.stderr
    assert "Fixed" not in result.stdout
    assert "`eye`" in result.stdout


def test_diff_writes_nothing_and_applies_as_a_patch():
    result = check("--diff", "--unsafe-fixes")
    assert (result.exit_code, Path("model.py").read_text()) == (1, MODEL)
    subprocess.run(["git", "apply", "-p0"], input=result.stdout_bytes, check=True)
    assert Path("model.py").read_text() == FIXED
    assert check("--diff").exit_code == 0


def test_what_is_ignored_is_not_fixed():
    write("model.py", kept := MODEL.replace("eye(4)", "eye(4)  # torchstray: ignore[unregistered-tensor]"))
    assert check("--fix", "--unsafe-fixes", "--ignore", "unregistered-parameter").exit_code == 0
    assert Path("model.py").read_text() == kept


def test_notes_are_hidden_unless_asked_for():
    write(
        "model.py",
        FIXED.replace("        self.gain =", "        self.spare = torch.ones(4)\n        self.gain ="),
    )
    assert "spare" not in check().stdout
    result = check("--notes")
    assert (result.exit_code, "`spare`" in result.stdout) == (0, True)


def test_stdin():
    result = check("-", "--stdin-filename", "unsaved.py", stdin=MODEL)
    assert "--> unsaved.py:8" in result.stdout
    assert "self.eye = torch.eye(4)" in result.stdout
    result = check("-", "--fix", stdin=MODEL)
    assert result.stdout == SAFE
    assert "`gain`" in result.stderr
    broken = check("-", "--fix", stdin="def (")
    assert (broken.exit_code, broken.stdout) == (2, "def (")


@pytest.mark.parametrize(
    "words",
    [["--unsafe-fixes"], ["absent.py"], ["-", "model.py"], ["--jobs", "0"], ["--stdin-filename=a", "."]],
)
def test_wrong_usage(words):
    assert check(*words).exit_code == 2


def test_gitignore_exclude_and_environments():
    for name in ["build/a.py", "src/gen_a.py", "src/gen_keep.py", "old/a.py", ".tox/a.py", "env/lib/a.py"]:
        write(name)
    write("env/pyvenv.cfg", "")
    write(".git/HEAD", "")
    write(".gitignore", "build/\ngen_*.py\n!\n")
    write("src/.gitignore", "!gen_keep.py\n")
    write("pyproject.toml", '[tool.torchstray]\nexclude = ["old"]\n')
    assert files_blamed() == ["model.py", "src/gen_keep.py"]
    assert files_blamed("src") == ["src/gen_keep.py"]
    assert files_blamed("build", "src/gen_a.py", "old/a.py") == ["build/a.py", "src/gen_a.py"]


def test_bad_files_give_one_line_each_and_the_rest_are_checked():
    write("broken.py", "def (")
    Path("loop.py").symlink_to("loop.py")
    Path("again").symlink_to(".")
    os.mkfifo("pipe")
    Path("pipe.py").symlink_to("pipe")
    result = check("--fix")
    assert result.exit_code == 2
    assert [line.split(":")[1] for line in result.stderr.splitlines()] == [" broken.py", " loop.py", " pipe"]
    assert Path("model.py").read_text() == SAFE


def test_workers_give_the_same_report():
    for number in range(120):
        write(f"many/m{number}.py")
    report = check("--jobs", "1").stdout
    assert "242 errors. Checked 121 files." in report
    assert run_check("--jobs", "2", capture_output=True, text=True).stdout == report


def run_check(*words, flags=(), **options):
    return subprocess.run(
        [sys.executable, *flags, "-m", "torchstray", "check", *words], check=False, **options
    )


def test_progress_on_a_terminal():
    for number in range(60):
        write(f"many/m{number}.py", "")
    screen, terminal = pty.openpty()
    run_check(stdout=subprocess.DEVNULL, stderr=terminal, env=os.environ | {"TERM": "xterm"})
    os.close(terminal)
    assert b"Checking" in os.read(screen, 10_000)
    os.close(screen)


def test_imports_neither_torch_nor_the_code():
    write("model.py", MODEL + "\nopen('ran', 'w')\n")
    imports = run_check(flags=["-X", "importtime"], capture_output=True, text=True).stderr
    names = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "torchstray.lint.runner" in names
    assert not names & {"torch", "model"}
    assert not Path("ran").exists()


def test_baseline_keeps_the_entries_of_a_file_that_cannot_be_read():
    def accepted():
        check("--baseline", "b.json", "--write-baseline")
        return json.loads(Path("b.json").read_text())["entries"]

    before = accepted()
    write("model.py", MODEL + "def f(:")
    assert accepted() == before != []
    write("model.py", FIXED)
    assert accepted() == []


@pytest.mark.parametrize("pattern", ["run_[a-Z]*", "[[:digit:]]x", "a\\", "!", "[", "[!]", "\0"])
def test_odd_gitignore_line_leaves_the_others_in_force(pattern):
    write(".gitignore", f"{pattern}\nbuild/\n")
    write("build/model.py")
    assert "Checked 1 file." in check().stdout
