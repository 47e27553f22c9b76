"""A worker that crashes, hangs or cannot start. A few lines of Python stand in for it."""

import pytest

from torchstray.selfcheck import supervisor
from torchstray.selfcheck.accelerator import Accelerator
from torchstray.selfcheck.outcomes import CRASHED, OUT_OF_TIME, Suite

WORKER = """
import json, os, sys, time
task = open(sys.argv[1], "rb").read()
with open(sys.argv[2], "a", buffering=1) as file:
    print("null", file=file)
    for name in ("first", "second", "third"):
        if name.encode() in task:
            if name == "second":
                {}
            print(json.dumps("ok " + name), file=file)
"""


@pytest.fixture
def outcomes(monkeypatch):
    def outcomes(worker, time_limit=200):
        monkeypatch.setattr(supervisor, "_WORKER", worker)
        monkeypatch.setattr(supervisor, "probes_for", lambda *_: ["first", "second", "third"])
        compared = supervisor.Supervisor(time_limit).compare(Accelerator("cuda", ""), [Suite.MIXES], print)
        return [each.real for each in compared]

    return outcomes


def test_it_goes_on_after_a_crash(outcomes):
    assert outcomes(WORKER.format("os._exit(1)")) == ["ok first", CRASHED, "ok third"]


@pytest.mark.slow
def test_it_goes_on_after_a_hang_but_waits_for_a_slow_start(outcomes, monkeypatch):
    monkeypatch.setattr(supervisor, "_LONGEST_SILENCE", 1.0)
    worker = f"import time; time.sleep(1.2){WORKER.format('time.sleep(600)')}"
    assert outcomes(worker) == ["ok first", CRASHED, "ok third"]


def test_it_stops_in_time(outcomes):
    assert outcomes(WORKER.format("time.sleep(600)"), time_limit=1)[1:] == [OUT_OF_TIME] * 2


def test_a_worker_that_cannot_start_is_an_error(outcomes):
    with pytest.raises(supervisor.WorkerError, match="ImportError: no driver"):
        outcomes("raise ImportError('no driver')")
