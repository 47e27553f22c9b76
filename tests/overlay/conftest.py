"""A project folder with files from an earlier run. Every test fails if anything in it changes."""

import os
import subprocess
import sys
import textwrap

import pytest

from torchstray.overlay import scratch_overlay


def fill(folder):
    for name in ("best.pt", "log.txt", "out/step-1/weights.bin", "out/step-2/weights.bin", "data/a.txt"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"old {name}\n")
    (folder / "empty").mkdir()
    (folder / "out/latest").symlink_to("step-2")
    (folder / "store").symlink_to(folder / "data")


def state_of(folder):
    return {
        path: (path.is_file() and path.read_bytes(), (s := path.lstat()).st_mode, s.st_mtime_ns, s.st_ino)
        for path in (folder, *folder.rglob("*"))
    }


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = (tmp_path / "home" / "project").resolve()
    fill(folder)
    monkeypatch.chdir(folder)
    for variable in [name for name in os.environ if name.startswith(("HF_", "HUGGINGFACE_", "TORCH_"))]:
        monkeypatch.delenv(variable)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    before = state_of(folder.parent)
    yield folder
    assert state_of(folder.parent) == before


@pytest.fixture
def twin(tmp_path):
    """The same files, to be changed for real."""
    folder = (tmp_path / "other" / "project").resolve()
    fill(folder)
    return folder


@pytest.fixture
def overlay(project):
    with scratch_overlay() as overlay:
        yield overlay


@pytest.fixture
def python(overlay):
    """Runs code in a new process in the overlay."""

    def run(code):
        command = [sys.executable, "-c", textwrap.dedent(code)]
        return subprocess.run(command, env=overlay.environment(), capture_output=True, text=True, timeout=200)

    return run
