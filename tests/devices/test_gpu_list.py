import pytest
import torch

import torchstray
from torchstray.devices.simulation import Simulation, active

LIST = "CUDA_VISIBLE_DEVICES"


@pytest.mark.parametrize(
    ("value", "count"),
    [("", 0), ("-1", 0), ("none", 0), ("1", 1), ("7", 1), ("2,0", 2), ("0,-1,1", 1), ("0,1,2,3", 3)],
)
def test_the_list_says_how_many_gpus_are_seen(monkeypatch, value, count):
    monkeypatch.setenv(LIST, value)
    with torchstray.simulate("cuda", gpus=3):
        assert (torch.cuda.device_count(), torch.accelerator.device_count()) == (count, count)
        assert torch.cuda.is_available() == torch.accelerator.is_available() == (count > 0)
        torch.manual_seed(0)
        with pytest.raises(RuntimeError, match="invalid device ordinal" if count else "No CUDA GPUs"):
            torch.ones(1, device=f"cuda:{count}")
        assert any("hid every GPU" in caveat for caveat in active().caveats) == (count == 0)


def test_the_program_can_set_it_until_it_uses_a_gpu(monkeypatch, two_gpus):
    monkeypatch.setenv(LIST, "1")
    assert torch.ones(1).cuda().device == torch.device("cuda:0")
    monkeypatch.setenv(LIST, "0,1")
    assert torch.cuda.device_count() == 1


def test_torchstrays_own_simulations_have_their_gpu(monkeypatch):
    monkeypatch.setenv(LIST, "")
    with Simulation():
        assert torch.ones(1).cuda().is_cuda
