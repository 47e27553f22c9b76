from types import SimpleNamespace

import torch
from torch import nn

from torchstray import audit


class Counter(nn.Module):
    def __init__(self, mean):
        super().__init__()
        self.layer, self.mean, self.calls = nn.Linear(2, 2), nn.Buffer(mean), nn.Buffer(torch.zeros(1))

    def forward(self, x):
        self.calls.add_(1)
        return self.layer(x - self.mean)


def test_aliases_that_would_go_stale_are_notes():
    model = Counter(torch.zeros(2))
    calls, monitor = model.calls, SimpleNamespace(weights=[each.data for each in model.parameters()])
    findings = audit(model, torch.ones(2)).findings
    assert {(each.severity, each.message.split("`")[1]) for each in findings} == {
        ("note", "calls"),
        ("note", "monitor.weights[0]"),
    }
    assert (calls.item(), len(monitor.weights)) == (0, 2)


def test_constants_snapshots_parents_and_lists_of_parameters_are_no_findings():
    mean = torch.zeros(2)
    model, other = Counter(mean), Counter(mean)
    harmless = model.state_dict(), list(model.parameters()), nn.Sequential(model), other
    state, parameters, parent, _ = harmless
    del harmless
    assert not audit(model, torch.ones(2)).findings
    assert len(state) == len(parameters) + 2 == len(parent.state_dict())


def test_one_parameter_in_two_models_is_split_only_where_a_move_replaces_it():
    model, other = nn.Linear(2, 2), nn.Linear(2, 2)
    other.weight = model.weight
    assert not audit(model).findings
    assert [each.rule for each in audit(model, device="xla").findings] == ["split-tie"]
