import copy
import pickle

import pytest
import safetensors.torch
import torch

from torchstray.state.values import has_real_values, hollow_of


@pytest.fixture
def state():
    return {"weight": torch.empty(2048, 2048, device="cuda").normal_(), "steps": torch.arange(3)}


def test_a_checkpoint_is_small_and_keeps_what_is_real(state, tmp_path):
    torch.save(state | {"loss": state["weight"].mean()}, tmp_path / "last.pt")
    loaded = torch.load(tmp_path / "last.pt")
    assert (tmp_path / "last.pt").stat().st_size < 10_000
    assert hollow_of(loaded["weight"]) == hollow_of(state["weight"])
    assert (loaded["weight"].shape, loaded["weight"].is_cuda) == ((2048, 2048), True)
    assert loaded["steps"].tolist() == [0, 1, 2]
    assert not has_real_values(loaded["loss"])


def test_a_loaded_checkpoint_of_real_values_can_be_written_over(tmp_path):
    torch.save(torch.arange(3_000_000), tmp_path / "last.pt")
    loaded = torch.load(tmp_path / "last.pt")
    torch.save(loaded, tmp_path / "last.pt")
    assert torch.load(tmp_path / "last.pt")[-1] == 2_999_999


def test_map_location_is_honoured(state, tmp_path):
    torch.save(state, tmp_path / "last.pt")
    assert torch.load(tmp_path / "last.pt", map_location="cpu")["weight"].is_cpu


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies_stay_hollow(state, copied):
    weight = copied(state)["weight"]
    assert (hollow_of(weight), weight.is_cuda) == (hollow_of(state["weight"]), True)


def test_a_safetensors_file_is_valid(state, tmp_path):
    safetensors.torch.save_file(state, tmp_path / "model.safetensors")
    loaded = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert loaded["weight"].shape == (2048, 2048)
    assert loaded["steps"].tolist() == [0, 1, 2]
    assert (tmp_path / "model.safetensors").stat().st_blocks < 1000
