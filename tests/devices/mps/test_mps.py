import copy
import io

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from torchstray.devices.errors import NotSimulatedError
from torchstray.devices.hollow import hollow_tensors
from torchstray.devices.mps.fallback import VARIABLE
from torchstray.devices.simulation import Simulation


@pytest.fixture
def mac(monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)
    with Simulation("mps") as simulation:
        yield simulation


def ones(*shape, **options):
    return torch.ones(shape or (2, 2), device="mps", **options)


def test_it_is_the_only_accelerator(mac):
    assert (torch.backends.mps.is_available(), torch.mps.device_count()) == (True, 1)
    assert (torch.accelerator.current_accelerator().type, torch.cuda.is_available()) == ("mps", False)
    x = ones(1)
    assert (x.is_mps, x.is_cuda, repr(x)) == (True, False, "tensor([1.], device='mps:0')")
    start, end = torch.mps.Event(enable_timing=True), torch.mps.Event(enable_timing=True)
    start.record()
    torch.mps.synchronize()
    end.record()
    assert start.elapsed_time(end) > 0
    with torch.Stream():
        assert torch.accelerator.current_stream().record_event(torch.Event(x.device, blocking=True)).query()


def test_a_mac_has_one_gpu():
    with pytest.raises(ValueError, match="only one mps device"):
        Simulation("mps", gpus=2)


def train(device):
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 4, 3), nn.GroupNorm(2, 4), nn.AdaptiveAvgPool2d(2), nn.Flatten(2), nn.Dropout()
    model = nn.Sequential(*layers, nn.TransformerEncoderLayer(4, 2, 8), nn.LSTM(4, 4)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        loss = checkpoint(model, torch.randn(3, 1, 6, 6, device=device), use_reentrant=False)[0].sum()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    torch.save(copy.deepcopy(model).state_dict(), file := io.BytesIO())
    file.seek(0)
    return torch.load(file)["0.weight"]


def test_training_gives_the_cpus_weights():
    expected = train("cpu")
    with Simulation("mps"):
        weight = train("mps")
        assert weight.is_mps
        torch.testing.assert_close(weight.cpu(), expected)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.from_numpy(np.zeros(2)).to("mps"),
        lambda: torch.tensor(np.zeros(2), device="mps"),
        lambda: torch.ones(2).to("mps", torch.float64),
        lambda: ones(dtype=torch.float64),
        lambda: ones().double(),
        lambda: ones().to(torch.float64),
        lambda: ones().type(torch.float64),
        lambda: ones().sum(dtype=torch.float64),
        lambda: nn.Linear(2, 2).double().to("mps"),
    ],
)
def test_there_is_no_float64(mac, make):
    with pytest.raises(TypeError, match="doesn't support float64"):
        make()


def test_float64_may_stay_on_the_cpu(mac):
    doubles = torch.ones(2, 2, dtype=torch.float64)
    results = (
        doubles.to("mps", torch.float32),
        ones() * doubles.sum(),
        doubles.type_as(ones()),
        ones().copy_(doubles),
    )
    assert {(each.dtype, each.device.type) for each in results} == {(torch.float32, "mps")}
    assert ones().cpu().double().dtype is torch.float64


def test_an_operator_with_no_kernel_is_refused_or_falls_back(mac, monkeypatch):
    with pytest.raises(NotImplementedError, match="'aten::linalg_eig' is not currently implemented"):
        torch.linalg.eig(ones())
    assert torch.linalg.svd(ones()).S.is_mps
    monkeypatch.setenv(VARIABLE, "1")
    with pytest.warns(UserWarning, match="fall back to run on the CPU"):
        assert torch.linalg.eig(ones()).eigenvalues.is_mps


@pytest.mark.skipif(torch.__version__ >= "2.14", reason="It has the kernel.")
def test_a_missing_backward_kernel_is_refused_for_hollow_tensors_too(mac):
    with hollow_tensors():
        images = torch.empty(64, 3, 512, 512, device="mps", requires_grad=True)
        small = F.interpolate(images, size=224, mode="bicubic", antialias=True)
        with pytest.raises(NotImplementedError, match="_upsample_bicubic2d_aa_backward"):
            small.sum().backward()
        with pytest.raises(TypeError, match="float64"):
            images.double()


@pytest.mark.parametrize(
    ("size", "error"), [(3, "input sizes must be"), (6, "output sizes must"), ((2, 8), "both")]
)
def test_adaptive_pooling_needs_even_windows(mac, size, error):
    assert F.adaptive_avg_pool2d(ones(1, 1, 4, 4), 2).is_mps
    with pytest.raises(NotImplementedError, match=error):
        F.adaptive_avg_pool2d(ones(1, 1, 4, 4), size)


def test_mixes(mac):
    assert torch.addcmul(ones(), torch.tensor(2.0), ones()).is_mps
    with pytest.raises(RuntimeError, match="Placeholder storage"):
        nn.Embedding(2, 2).to("mps")(torch.tensor([0]))
    with pytest.raises(RuntimeError, match="mps:0 and cpu"):
        ones() @ torch.ones(2, 2)
    with pytest.raises(RuntimeError, match="Expected a 'mps' device type for generator"):
        torch.randn(2, device="mps", generator=torch.Generator())


def test_its_generator_can_be_saved_and_seeded_apart(mac):
    torch.mps.manual_seed(5)
    state, first = torch.mps.get_rng_state(), torch.rand(2, device="mps")
    torch.mps.set_rng_state(state)
    assert torch.equal(torch.rand(2, device="mps"), first)
    assert torch.equal(torch.rand(2, device="mps", generator=torch.Generator("mps").manual_seed(5)), first)


def dtypes_under_autocast(dtype):
    x, weight = (
        torch.empty(2, 2, 2, 2, 2, device="mps", dtype=dtype),
        torch.empty(2, device="mps", dtype=dtype),
    )
    with torch.autocast("mps"):
        results = [
            F.batch_norm(x, None, None, weight, weight, True),
            F.conv_transpose3d(x, x),
            F.conv3d(x, x),
        ]
        results += [x @ x, x.sum(), x.exp(), x.relu(), F.layer_norm(x, (2,)), F.interpolate(x, 4), x.atan2(x)]
    return [result.dtype for result in results]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_autocast_agrees_with_torchs_own_rules_on_fake_tensors(dtype):
    with FakeTensorMode():
        expected = dtypes_under_autocast(dtype)
    with Simulation("mps"):
        assert dtypes_under_autocast(dtype) == expected


def test_a_program_that_asks_for_another_device_is_told_how_to_get_it(mac):
    with pytest.raises(NotSimulatedError, match="--device cuda"):
        ones().cuda()
    with pytest.raises((AssertionError, RuntimeError), match="--device cuda"):
        torch.cuda.current_device()
