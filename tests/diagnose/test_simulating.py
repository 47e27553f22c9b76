import pytest
import torch
from torch import nn

import torchstray


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.identity = torch.eye(2)

    def forward(self, x):
        return x - self.identity


def test_the_error_is_torchs_own_with_our_note_every_time():
    simulation, model = torchstray.simulate("cuda"), Model()
    for _ in range(2):
        with simulation, pytest.raises(RuntimeError) as raised:
            model.cuda()(torch.ones(2, 2, device="cuda"))
        assert str(raised.value).startswith("Expected all tensors to be on the same device, but found")
        (note,) = raised.value.__notes__
        assert "`identity` stayed on cpu when Model moved to cuda:0" in note
        assert "self.identity = nn.Buffer(torch.eye(2), persistent=False)" in note


def test_leaving_restores_modules_and_optimizers():
    before = [dict(vars(kind)) for kind in (nn.Module, torch.optim.Optimizer)]
    with pytest.raises(KeyError), torchstray.simulate():
        raise KeyError
    assert [dict(vars(kind)) for kind in (nn.Module, torch.optim.Optimizer)] == before


def test_a_simulation_that_is_never_left_ends_quietly(launch):
    finished = launch.python("-c", "import torchstray; gpu = torchstray.simulate(); gpu.__enter__()")
    assert (finished.returncode, finished.stderr) == (0, "")
