import pytest
import torch

from torchstray.device_names import BACKENDS, DEFAULT_GPU_MODEL, GPU_MODELS
from torchstray.devices.cards import CARDS
from torchstray.devices.simulation import Simulation
from torchstray.profiling.roofline import ROOFLINES


@pytest.mark.parametrize("kind", BACKENDS)
def test_each_kind_is_simulated_and_has_rules(kind):
    with Simulation(kind), pytest.raises(RuntimeError, match=r"same device|XLA tensor"):
        torch.ones(2, 2, device=kind) @ torch.ones(2, 2)


def test_each_gpu_model_has_a_card_and_a_roofline():
    assert set(GPU_MODELS) == set(CARDS) == set(ROOFLINES)


def test_the_default_gpu_model_is_that_of_every_simulation():
    with Simulation("cuda"):
        assert torch.cuda.get_device_name() == CARDS[DEFAULT_GPU_MODEL].name
