"""Runs a program with a dry run's shortcuts in this process, on a clock by which every loop is slow."""

import itertools
import json
import textwrap
from dataclasses import dataclass
from functools import partial

import pytest

from torchstray.dry_run.job import Job, Order, Plan
from torchstray.dry_run.journal import Cut, Failure, Journal
from torchstray.dry_run.loops.clock import Clock
from torchstray.dry_run.shortcuts import Shortcuts
from torchstray.report.report import Report
from torchstray.running import Program, RunOptions, run_program

PRELUDE = (
    "import itertools, json, torch; from torch import nn; from torch.utils.data import *; seen = []; "
    "model = nn.Linear(2, 2).cuda(); optimizer = torch.optim.SGD(model.parameters(), 0.1); "
    "infer = lambda: model(torch.ones(2, device='cuda')); "
    "train = lambda: (infer().sum().backward(), optimizer.step())"
)


@dataclass(frozen=True)
class Shortened:
    seen: list | None
    """What the program put in its list of that name, if it reached its end."""
    report: Report
    cuts: dict
    """By line: how many iterations ran, and how many the real job has."""
    failure: Failure | None


@pytest.fixture
def shortened(tmp_path, monkeypatch, capfd):
    """The program's second line is the first of `source`. It can call `train()` and `infer()`."""
    monkeypatch.chdir(tmp_path)

    def run(source, *, plan=None, whole=(), seconds_each=1.0):
        clock = itertools.count(0, seconds_each)
        monkeypatch.setattr(Clock, "now", lambda _: next(clock))
        script, journal = tmp_path / "job.py", Journal(tmp_path)
        script.write_text(f"{PRELUDE}{textwrap.dedent(source).rstrip()}\nprint('SEEN', json.dumps(seen))\n")
        order = Order(Job(str(script), whole=whole), tmp_path, plan or Plan())
        options = RunOptions(shortcuts=partial(Shortcuts, order), checks_memory=True)
        report = run_program(Program(str(script)), options).report
        printed = capfd.readouterr().out.partition("SEEN")[2]
        cuts = {cut.location.line: (cut.ran, cut.total) for cut in journal.entries(Cut)}
        return Shortened(
            json.loads(printed or "null"), report, cuts, next(iter(journal.entries(Failure)), None)
        )

    return run
