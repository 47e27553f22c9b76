"""The simulator against what the CUDA build of torch did on the null driver: see conformance/refusals."""

import json
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from torchstray.devices.cards import CARDS
from torchstray.devices.errors import NotSimulatedError
from torchstray.devices.hollow import hollow_tensors
from torchstray.devices.simulation import Simulation
from torchstray.selfcheck.refusal_probes import PROBES, deterministic, outcome_of
from torchstray.state.values import has_real_values

ROOT = Path(__file__).parents[3]
RECORDED = json.loads((ROOT / "conformance/refusals/recorded/probes.json").read_text())["probes"]
CARD_OF = {f"{card.major}.{card.minor}": card for card in CARDS.values()}
FROM_SOURCE = {
    "GRU trained": "ok",
    "GRU trained in eval mode": "RuntimeError: cudnn RNN backward can only be called in training mode",
    "GRU with a sliced state": "RuntimeError: rnn: hx is not contiguous",
    "second derivative of GRU": "NotImplementedError: the derivative for '_cudnn_rnn_backward'",
    "all of these without cuDNN": "ok",
}


def expected(name, capability):
    outcome = FROM_SOURCE.get(name) or RECORDED[name].get(capability, RECORDED[name]["8.0"])
    if "rfft" in name and "bfloat16" in name and torch.__version__ < "2.14":
        return None
    return outcome.partition(" This could be because")[0]


def differences(probes, capability):
    outcomes = {
        name: (outcome_of(probe, "cuda"), expected(name, capability)) for name, probe in probes.items()
    }
    return {
        name: (got, wanted)
        for name, (got, wanted) in outcomes.items()
        if wanted and not got.startswith(wanted)
    }


@pytest.mark.parametrize("capability", CARD_OF)
def test_each_probe_has_the_recorded_outcome(capability):
    with Simulation("cuda", card=CARD_OF[capability]):
        assert differences(PROBES, capability) == {}
        assert differences(PROBES, capability) == {}, "a verdict that was cached"


def test_the_outcomes_are_the_same_in_a_dry_run(gpu):
    with hollow_tensors():
        assert differences(PROBES, "8.0") == {}


def test_hollow_tensors_are_refused_too(gpu):
    with hollow_tensors(), deterministic():
        links = torch.empty(8192, 8192, dtype=torch.int64, device="cuda")
        with pytest.raises(NotImplementedError, match="addmm_cuda"):
            links @ links
        images = torch.empty(64, 64, 256, 256, device="cuda", requires_grad=True)
        with pytest.raises(RuntimeError, match="adaptive_avg_pool2d_backward_cuda"):
            F.adaptive_avg_pool2d(images, 7).sum().backward()
        with pytest.raises(RuntimeError, match="without overflow"):
            images.half().masked_fill(images > 0, -1e9)
        volumes = F.avg_pool3d(images.half(), 2)
        volumes.sum().item()
        assert (volumes.dtype, has_real_values(volumes)) == (torch.float16, False)


def test_collectives_have_the_recorded_outcomes(gpu):
    from conformance.refusals.collectives import PROBES

    refused = {name: probe for name, probe in PROBES.items() if RECORDED[name]["8.0"] != "ok"}
    accepted = {name: PROBES[name] for name in PROBES if name.endswith(("channels_last", "SUM", "float8"))}
    assert differences(refused | accepted, "8.0") == {}


def test_the_cpu_keeps_its_own_kernels(gpu):
    counts = torch.ones(2, 2, dtype=torch.int64)
    assert (counts @ counts).tolist() == [[2, 2], [2, 2]]


def test_a_cleared_signature_does_not_excuse_another_dtype_or_mode(gpu):
    image = torch.ones(1, 1, 4, 4, device="cuda", requires_grad=True)
    F.adaptive_avg_pool2d(image, 3).sum().backward()
    with deterministic():
        F.adaptive_avg_pool2d(image, 1).sum().backward()
        with pytest.raises(RuntimeError, match="adaptive_avg_pool2d_backward_cuda"):
            F.adaptive_avg_pool2d(image, 3).sum().backward()


def test_warn_only_warns(gpu):
    with deterministic(warn_only=True), pytest.warns(UserWarning, match="_bincount_cuda does not have"):
        torch.bincount(torch.tensor([1], device="cuda"), torch.ones(1, device="cuda"))


def test_what_is_computed_wider_has_the_right_values_and_gradients(gpu):
    volume = torch.arange(8.0, device="cuda").half().view(1, 1, 2, 2, 2).requires_grad_()
    (mean := F.avg_pool3d(volume, 2)).backward()
    assert (mean.item(), mean.dtype, volume.grad.unique().tolist()) == (3.5, torch.float16, [0.125])
    assert torch.histc(torch.tensor([0, 1, 1], device="cuda"), 2, 0, 1).tolist() == [1, 2]


def test_out_dtype_accumulates_in_float32(gpu):
    large = torch.full((2, 2), 300.0, dtype=torch.float16, device="cuda")
    assert torch.mm(large, large, out_dtype=torch.float32).unique().tolist() == [180_000]


def test_a_librarys_rule_for_cudas_autocast_is_followed(gpu):
    @torch.library.custom_op("torchstray_tests::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    double.register_autocast("cuda", torch.float32)
    with torch.autocast("cuda"):
        result = double(torch.ones(2, dtype=torch.float16, device="cuda"))
    assert (result.dtype, result.device.type) == (torch.float32, "cuda")


def test_a_kernel_that_only_cuda_has_names_a_way_around(gpu):
    gates = torch.ones(1, 4, device="cuda")
    with pytest.raises(NotSimulatedError, match="register_kernel"):
        torch.ops.aten._thnn_fused_lstm_cell(gates, gates, gates[:, :1])


def test_deterministic_mode_may_begin_between_forward_and_backward(gpu):
    scores = torch.zeros(4, 1, 3, device="cuda", requires_grad=True)
    loss = torch.nn.functional.ctc_loss(scores, torch.ones(1, 2, dtype=torch.long, device="cuda"), [4], [2])
    with deterministic(True), pytest.raises(RuntimeError, match="ctc_loss_backward_gpu"):
        loss.backward()
