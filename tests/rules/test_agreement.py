"""`check` and `run` give the same rule, line and help for the same program."""

from importlib.util import find_spec

import pytest

from torchstray.lint.files.workspace import Workspace
from torchstray.lint.runner import Checker
from torchstray.rules import Rule
from torchstray.rules.catalogue import page
from torchstray.running import Program, RunOptions, run_program

MODEL = """\
import torch
from torch import nn
from torch.distributions import Normal

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        {}
    def forward(self, x):
        return {}

Net().to("cuda")(torch.ones(4, 4, device="cuda")).sum().backward()
"""
STRAYS = [
    ("self.eye = torch.eye(4)", "x @ self.eye"),
    ("self.taps = [torch.ones(4), torch.ones(4)]", "self.fc(x) + self.taps[0]"),
    ("self.taps = {'a': torch.ones(4)}", "self.fc(x) + self.taps['a']"),
    ("self.fc.mask = torch.ones(4, 4)", "x @ (self.fc.weight * self.fc.mask)"),
    ("self.gain = torch.ones(4, requires_grad=True)", "x * self.gain"),
    ("self.gain = nn.Parameter(torch.ones(4)) * 0.1", "x * self.gain"),
    ("self.heads = [[nn.Linear(4, 4)], [nn.Linear(4, 4)]]", "self.heads[0][0](x)"),
    ("self.prior = Normal(torch.zeros(4), torch.ones(4))", "self.prior.log_prob(self.fc(x))"),
    ("self.raw = self.fc.weight.data", "self.fc(x) @ self.raw"),
    ("pass", "self.fc(x) + torch.Tensor([1, 2, 3, 4])"),
]
UNSEEN_BY_CHECK = {Rule.REPEATED_TRANSFER, Rule.META_LEFTOVER}
"""In their examples it has only a note, or nothing."""
LINTED = [rule for rule in Rule if find_spec(f"torchstray.lint.rules.{rule.name.lower()}")]


def verdicts(findings):
    return {(each.rule, each.line, each.help) for each in findings if each.severity != "note"}


def assert_agreement(source, folder):
    script = folder / "program.py"
    script.write_text(source)
    checker = Checker([str(script)], Workspace({}))
    checker.check()
    outcome = run_program(Program(str(script), ()), RunOptions(device="xla" if "_xla" in source else "cuda"))
    assert (
        verdicts(each.finding for each in checker.diagnostics) == verdicts(outcome.report.findings) != set()
    )


@pytest.mark.parametrize("rule", [rule for rule in LINTED if rule not in UNSEEN_BY_CHECK])
def test_on_the_example_of_a_rule(rule, tmp_path):
    assert_agreement(page(rule).wrong, tmp_path)


@pytest.mark.parametrize(("held", "result"), STRAYS)
def test_on_each_way_to_hold_a_stray(held, result, tmp_path):
    assert_agreement(MODEL.format(held, f"self.fc(x) + {result}"), tmp_path)
