import importlib
import io
import sys
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from torchstray.devices.errors import NotSimulatedError
from torchstray.devices.simulation import Simulation


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """A torch_xla on the path, as if pip had installed it."""
    (tmp_path / "torch_xla.py").write_text("is_real = True\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("torch_xla", None)


def test_a_tpu_script_trains(xla, capsys):
    import torch_xla
    import torch_xla.core.xla_model as xm
    import torch_xla.distributed.parallel_loader as pl
    import torch_xla.distributed.xla_multiprocessing as xmp

    losses = []

    def train(ordinal, steps):
        device = torch_xla.device()
        model = nn.Linear(2, 1).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for batch in pl.ParallelLoader([torch.ones(4, 2)] * steps, [device]).per_device_loader(device):
            with torch_xla.step():
                optimizer.zero_grad()
                loss = checkpoint(model, batch, use_reentrant=False).square().mean()
                loss.backward()
                xm.optimizer_step(optimizer)
                xm.add_step_closure(lambda loss: losses.append(loss.item()), (loss,))
        xm.master_print(ordinal, torch_xla.runtime.world_size())

    xmp.spawn(train, args=(3,))
    assert len(losses) == 3
    assert losses[2] < losses[0]
    assert capsys.readouterr().out == "0 1\n"
    assert xla.caveats == ["torch_xla's processes ran as one, with ordinal 0."]


def test_the_loader_moves_tensors_in_any_container_and_leaves_the_batch_alone(xla):
    from torch_xla.distributed.parallel_loader import MpDeviceLoader

    @dataclass(frozen=True)
    class Batch:
        pair: tuple

    original = Batch(namedtuple("Pair", "x rest")(torch.ones(1), [{"y": torch.ones(1)}, "text"]))
    [moved] = MpDeviceLoader([original], "xla")
    assert moved.pair.x.is_xla
    assert moved.pair.rest[0]["y"].is_xla
    assert original.pair.rest[0]["y"].is_cpu


def test_a_saved_state_dict_keeps_its_metadata_and_loads_without_the_simulation():
    file = io.BytesIO()
    with Simulation("xla"):
        import torch_xla.core.xla_model as xm

        xm.save(nn.BatchNorm1d(2).to("xla").state_dict(), file)
    file.seek(0)
    state = torch.load(file)
    assert state["weight"].is_cpu
    assert state._metadata[""]["version"] == 2


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("import torch_xla.distributed.fsdp", "torch_xla.distributed.fsdp"),
        ("from torch_xla.core.xla_model import all_to_all", "torch_xla.core.xla_model.all_to_all"),
        ("import torch_xla.debug.metrics as met; met.metric_data('a')", "metrics.metric_data"),
        ("import torch_xla; torch_xla._XLAC", "torch_xla._XLAC"),
    ],
)
def test_any_other_name_says_that_it_is_not_simulated(xla, code, name):
    importlib.invalidate_caches()
    with pytest.raises(NotSimulatedError, match=f"{name} is not simulated"):
        exec(code)


def test_a_library_can_probe_for_a_name(xla):
    import torch_xla

    assert not hasattr(torch_xla, "experimental")
    with pytest.raises(ImportError):
        import torch_xla.experimental


def test_it_shadows_an_installed_torch_xla_and_then_vanishes(installed):
    with Simulation("xla"):
        stand_in = importlib.import_module("torch_xla")
        assert not hasattr(stand_in, "is_real")
    assert not [name for name in sys.modules if name.startswith("torch_xla")]
    assert not hasattr(torch, "xla")
    assert importlib.import_module("torch_xla").is_real
    with pytest.raises(RuntimeError, match="has ended"):
        stand_in.device()


def test_under_cuda_the_import_tells_of_the_flag_and_a_probe_finds_nothing():
    finders = list(sys.meta_path)
    with Simulation("cuda"):
        assert importlib.util.find_spec("torch_xla") is None
        with pytest.raises(ModuleNotFoundError, match="--device xla") as raised:
            import torch_xla.core.xla_model  # noqa: F401
    assert raised.value.name == "torch_xla"
    assert sys.meta_path == finders


def test_under_cuda_an_installed_torch_xla_is_absent_too(installed):
    with Simulation("cuda"):
        assert importlib.util.find_spec("torch_xla") is None
        with pytest.raises(ModuleNotFoundError, match="--device xla"):
            importlib.import_module("torch_xla")
    assert importlib.import_module("torch_xla").is_real


def test_what_torch_xla_has_dropped_is_the_program_s_fault(xla):
    import torch_xla.core.xla_model as xm
    import torch_xla.distributed.xla_multiprocessing as xmp

    with pytest.raises(AttributeError, match="global_ordinal") as raised:
        xm.get_ordinal()
    assert not isinstance(raised.value, NotSimulatedError)
    with pytest.raises(ValueError, match=r"Unsupported nprocs \(8\)"):
        xmp.spawn(print, nprocs=8)


def test_a_seed_is_the_device_s_alone(xla):
    import torch_xla
    import torch_xla.core.xla_model as xm

    on_cpu, draws = torch.get_rng_state(), []
    for _ in range(2):
        torch_xla.manual_seed(7)
        draws.append(torch.rand(3, device="xla").tolist())
    assert draws[0] == draws[1]
    assert xm.get_rng_state() == 7
    assert torch.equal(torch.get_rng_state(), on_cpu)


def test_a_script_can_log_its_rate_and_metrics(xla):
    import torch_xla.core.xla_model as xm
    import torch_xla.debug.metrics as met

    tracker = xm.RateTracker()
    tracker.add(128)
    assert tracker.rate() > 0
    assert "no metrics" in met.metrics_report()
    assert xm.get_memory_info()["bytes_limit"] > 0
    assert "made-up" in xla.caveats[0]
