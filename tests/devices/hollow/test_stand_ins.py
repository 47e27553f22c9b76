"""Made-up values must let a program follow its usual paths."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn


@pytest.fixture
def logits():
    return nn.Linear(512, 1000).cuda()(torch.ones(256, 512, device="cuda"))


@pytest.fixture
def labels():
    return torch.randint(1000, (256,), device="cuda")


def test_a_loss_is_near_that_of_an_untrained_model(logits, labels):
    assert F.cross_entropy(logits, labels).item() == pytest.approx(math.log(1000), rel=0.2)


def test_probabilities_can_be_sampled(logits):
    choices = torch.distributions.Categorical(logits.softmax(-1)).sample()
    assert 0 <= choices.min() < choices.max() < 1000


def test_indices_are_in_range_and_differ(logits):
    best = logits.topk(5).indices
    assert 0 <= best.min() < best.max() < 1000


def test_a_mask_is_neither_empty_nor_full(logits):
    assert 0 < len(logits[logits.sigmoid() > 0.5]) < logits.numel()


def test_some_prediction_is_right(logits, labels):
    assert (logits.argmax(1) == labels).sum() > 0


def test_guards_against_nan_pass(logits):
    assert logits.log().isfinite().all()
    assert not (logits / logits.sum()).isnan().any()


def test_a_scaled_step_is_not_skipped():
    layer = nn.Linear(512, 512).cuda()
    optimizer, scaler = torch.optim.Adam(layer.parameters()), torch.amp.GradScaler()
    with torch.autocast("cuda"):
        scaler.scale(layer(torch.ones(256, 512, device="cuda")).mean()).backward()
    scaler.step(optimizer)
    assert optimizer.state


def test_numpy_sees_the_same_values_as_torch(logits):
    on_host = logits.detach().cpu()
    assert on_host.numpy()[5, 7] == on_host[5, 7].item() != 0


def test_making_values_up_leaves_the_program_s_generator_alone(logits):
    state = torch.get_rng_state().tolist()
    logits.sum().item()
    assert torch.get_rng_state().tolist() == state


def test_the_lines_that_read_stand_ins_are_recorded(logits, reads):
    torch.ones(2).sum().item()
    assert reads.locations() == []
    logits.mean().item()
    assert [each.file for each in reads.locations()] == [__file__]
