"""The ways that a run takes on a system other than Linux. Here they are taken on any system."""

import multiprocessing
import os
import shutil
import subprocess
import sys

import pytest

from torchstray.running import child_processes, process_tree


@pytest.mark.skipif(not shutil.which("ps"), reason="needs ps")
def test_children_are_found_without_proc():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child:
        parents = process_tree._from_ps()
        child.communicate(b"\n")
    assert parents[child.pid] == os.getpid()


@pytest.mark.parametrize(("method", "is_told"), [("spawn", True), ("fork", False)])
def test_a_caveat_says_that_linux_would_fork(run, monkeypatch, method, is_told):
    monkeypatch.setattr(child_processes, "_IS_LINUX", False)
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: method)
    monkeypatch.setattr(multiprocessing.process.BaseProcess, "start", lambda _: None)
    report = run("ones()\ntorch.multiprocessing.Process().start()").report
    assert any("Linux forks them" in caveat for caveat in report.caveats) == is_told
