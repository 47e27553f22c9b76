"""Fails a test on any contained fault of ours, and runs whole programs in processes that end with it."""

import json
import linecache
import multiprocessing
import os
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

TIMEOUT = 240

# The programs that run inside a test have no `if __name__ == "__main__"`, which the other methods need.
multiprocessing.set_start_method("fork", force=True)


@dataclass(frozen=True)
class Run:
    status: int
    stdout: str
    stderr: str
    findings: list
    summary: str
    caveats: list

    @property
    def blamed(self):
        """Each finding's rule, and the comment on its line."""
        lines = (linecache.getline(each["file"] or "", each["line"] or 0) for each in self.findings)
        return [
            (finding["rule"], line.rpartition("#")[2].strip())
            for finding, line in zip(self.findings, lines, strict=True)
        ]


@pytest.fixture(scope="session")
def fault_log(tmp_path_factory):
    """Child processes inherit the variable, so their faults land here too."""
    log = tmp_path_factory.mktemp("faults") / "log"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHSTRAY_FAULT_LOG", str(log))
        yield log


@pytest.fixture(autouse=True)
def no_contained_fault(fault_log):
    yield
    if fault_log.exists():
        faults = fault_log.read_text()
        fault_log.unlink()
        pytest.fail(faults, pytrace=False)


@pytest.fixture
def provoked_fault(fault_log, no_contained_fault):
    """For a test that breaks torchstray on purpose."""
    yield
    assert fault_log.exists(), "No fault was contained."
    fault_log.unlink()


class Launcher:
    def __init__(self, folder):
        self._folder = folder
        self._groups = []

    def python(self, *arguments, path=None):
        """`path` is put on PYTHONPATH."""
        folders = [Path(each).absolute() for each in (path, *_python_path()) if each]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, folders)),
            "OMP_NUM_THREADS": "1",
            "HF_HUB_OFFLINE": "1",
            "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        }
        command = [sys.executable, *map(str, arguments)]
        streams = self._folder / "stdout", self._folder / "stderr"
        # Files and not pipes, which an orphan would hold open.
        with streams[0].open("w") as stdout, streams[1].open("w") as stderr:
            process = subprocess.Popen(
                command, cwd=self._folder, env=environment, stdout=stdout, stderr=stderr, process_group=0
            )
        self._groups.append(process.pid)
        status = process.wait(TIMEOUT)
        return subprocess.CompletedProcess(command, status, *(stream.read_text() for stream in streams))

    def run(self, *arguments, path=None):
        report = self._folder / "report.json"
        command = ("-m", "torchstray", "run", "--format=json", f"--output={report}")
        finished = self.python(*command, *arguments, path=path)
        assert report.exists(), finished.stderr
        data = json.loads(report.read_text())
        outputs = finished.returncode, finished.stdout, finished.stderr
        return Run(*outputs, data["findings"], data["summary"], data["caveats"])

    def close(self):
        for group in self._groups:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(group, signal.SIGKILL)


def _python_path():
    return os.environ.get("PYTHONPATH", "").split(os.pathsep)


@pytest.fixture
def launch(tmp_path):
    launcher = Launcher(tmp_path)
    yield launcher
    launcher.close()
