import pytest
import torch
from torch import nn

import torchstray
from torchstray import move, repair


def tied_models():
    encoder, decoder = nn.Linear(3, 2), nn.Linear(2, 3)
    decoder.weight.data = encoder.weight.data.t()
    encoder.counts = nn.Buffer(torch.zeros(2))
    decoder.counts = nn.Buffer(torch.zeros(2))
    decoder.counts = encoder.counts
    return encoder, decoder


def assert_tied(encoder, decoder):
    with torch.no_grad():
        encoder.weight.add_(1)
        encoder.counts.add_(1)
    assert torch.equal(decoder.weight, encoder.weight.t())
    assert torch.equal(decoder.counts, encoder.counts)


def test_repaired_models_that_move_one_by_one_stay_tied(cuda):
    encoder, decoder = map(repair, tied_models())
    encoder.to(cuda)
    assert decoder.weight.is_cpu
    assert decoder.counts.is_cpu
    decoder.to(cuda)
    assert decoder.weight.device == decoder.counts.device == cuda
    assert_tied(encoder, decoder)
    decoder.to("cpu", torch.float64)
    assert_tied(encoder.to("cpu", torch.float64), decoder)


def test_a_model_that_was_written_to_between_the_moves_keeps_its_values():
    encoder, decoder = map(repair, tied_models())
    encoder.double()
    nn.init.constant_(decoder.weight, 7)
    assert decoder.double().weight.eq(7).all()
    assert not encoder.weight.eq(7).any()


@pytest.mark.parametrize("copy", [False, True])
def test_moving_things_together_keeps_their_ties_and_aliases(cuda, copy):
    encoder, decoder = tied_models()
    *_, outside = move((encoder, decoder, {"counts": encoder.counts[1:]}), cuda, copy=copy)
    assert outside["counts"].device == cuda
    encoder.counts.add_(1)
    assert outside["counts"].item() == (0 if copy else 1)
    if not copy:
        assert_tied(encoder, decoder)


def test_an_audit_names_a_tie_with_another_model_of_its_caller():
    encoder, decoder = tied_models()
    (finding,) = torchstray.audit(encoder).findings
    assert (finding.rule, finding.severity) == ("split-tie", "warning")
    assert "`decoder.weight` is split from `weight`" in finding.message
    repair(decoder)
    assert not torchstray.audit(repair(encoder)).findings
