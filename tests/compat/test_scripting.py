import io

import pytest
import torch
from torch import nn

from torchstray import BufferDict, BufferList, audit, move, repair

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")
X = torch.ones(2)


class Filters(nn.Module):
    def __init__(self):
        super().__init__()
        self.taps = BufferList([torch.ones(2), torch.arange(2)])
        self.styles = BufferDict({"calm": torch.full((2,), 3.0)})

    def forward(self, x):
        for tap in self.taps:
            x = x + tap
        return x * self.styles["calm"] + self.taps[0]


class Shift(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.calls = nn.Linear(2, 2), nn.Buffer(torch.zeros(1))
        self.shift, self.scales = torch.ones(2), [torch.ones(2)]

    def forward(self, x):
        self.calls += 1
        return self.layer(x) * self.scales[0] + self.shift


def reloaded(scripted):
    return torch.jit.load(io.BytesIO(scripted.save_to_buffer()))


def test_buffer_containers_can_be_scripted_and_the_model_stays_as_it_was():
    model = nn.Sequential(Filters())
    create = torch.jit._recursive.create_script_module
    scripted = reloaded(torch.jit.script(model))
    assert torch.equal(scripted(X), model(X))
    assert scripted.state_dict().keys() == model.state_dict().keys()
    assert scripted.double()(X.double()).dtype == torch.float64
    assert (type(model[0].taps), list(model.parameters())) == (BufferList, [])
    assert torch.jit._recursive.create_script_module is create


@pytest.mark.parametrize("stored", [lambda each: each, reloaded])
@pytest.mark.parametrize("carry", [lambda model: repair(model).half(), lambda model: move(model, torch.half)])
def test_a_move_carries_the_attributes_of_a_scripted_child(carry, stored):
    model = carry(nn.Sequential(stored(torch.jit.script(Shift()))))
    assert model(X.half()).dtype == torch.float16


def test_an_audit_calls_a_model_with_a_scripted_child_and_undoes_it():
    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.child, self.mask = torch.jit.script(Shift()), torch.ones(2)

        def forward(self, x):
            return self.child(x) * self.mask

    model = Parent()
    before = model.child.layer.weight, model.child.calls
    report = audit(model, X, optimizer=torch.optim.SGD(model.parameters()))
    assert {each.path: each.severity for each in report.at_least("warning")} == {
        "mask": "error",
        "child.shift": "warning",
        "child.scales[0]": "warning",
    }
    assert "backward" in report.summary
    assert any("ran unchecked" in each for each in report.caveats)
    assert (model.child.layer.weight is before[0], model.child.calls is before[1]) == (True, True)
    assert (model.child.calls.item(), before[0].grad) == (0, None)
    assert not audit(repair(model, X), X).at_least("warning")
