"""A project on disk, and the real command line to run in it."""

import json
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

HEADER = """\
import torch
import torch.nn.functional as F
from torch import nn

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
"""


@dataclass(frozen=True)
class Result:
    status: int
    stdout: str
    stderr: str


class Project:
    def __init__(self, folder, server):
        self.folder, self._server = folder / "project", server
        self._streams = [folder / "stdout", folder / "stderr"]
        self.folder.mkdir()

    def write(self, body, name="train.py"):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(HEADER + textwrap.dedent(body).lstrip("\n"))
        return path

    def files(self):
        return {path: path.read_bytes() for path in self.folder.rglob("*") if path.is_file()}

    def torchstray(self, *words):
        return self._execute("torchstray", *words)

    def on_the_cpu(self):
        return self._execute("python", "train.py")

    def _execute(self, *words):
        request = json.dumps([self.folder, self._streams, words], default=str)
        print(request, file=self._server.stdin, flush=True)
        status = int(self._server.stdout.readline())
        return Result(status, *(each.read_text() for each in self._streams))


@pytest.fixture(scope="session")
def fork_server(fault_log):
    if sys.platform != "linux":
        pytest.skip("Only on Linux is a fork safe once torch is imported.")
    command = [sys.executable, "-B", Path(__file__).with_name("fork_server.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        yield server


@pytest.fixture
def project(tmp_path, fork_server):
    return Project(tmp_path, fork_server)
