"""Each public name explains itself, and those that ship in production load little."""

import doctest
import json
import sys
import threading

import pytest
import torch
from torch import nn

import torchstray

PRODUCTION = """
import json, sys, torch, torchstray
model = torch.nn.Linear(2, 2)
model.mask, model.heads = torch.ones(2), [torch.nn.Linear(2, 2)]
model.taps = torchstray.BufferList([torch.ones(1)])
torchstray.repair(model, optimizer=None).half().state_dict()
torchstray.move({"model": model, "batch": torch.ones(2)}, "meta")
print(json.dumps([name.split(".")[1] for name in sys.modules if name.startswith("torchstray.")]))
"""


@pytest.mark.parametrize("name", torchstray.__all__)
def test_the_docstring_has_an_example_that_runs(name, monkeypatch):
    for owner in (sys, threading):  # `install` replaces these.
        monkeypatch.setattr(owner, "excepthook", owner.excepthook)
    names = {"torch": torch, "nn": nn, "torchstray": torchstray}
    example = doctest.DocTestParser().get_doctest(getattr(torchstray, name).__doc__, names, name, None, None)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert attempted
    assert not failed


def test_repair_and_move_without_inputs_load_no_simulator(launch):
    packages = json.loads(launch.python("-c", PRODUCTION).stdout)
    assert set(packages) == {"mend", "state", "compat", "report", "rules"}
