"""Files that this release wrote must open in every later one. Add fixtures, and change none."""

import io
import pickle
import pickletools
from pathlib import Path

import pytest
import torch
from torch import nn

import torchstray
from torchstray.mend import stored

FIXTURES = Path(__file__).parent / "fixtures"


def build():
    """Of torch's classes alone, so that its pickle needs nothing from this file."""
    model = nn.Module()
    model.stack = nn.Sequential(nn.Identity())
    model.stack.extra = [nn.Linear(1, 1, bias=False)]
    model.stack.count = nn.Buffer(torch.zeros(1))
    model.heads = {"a": nn.Linear(1, 1, bias=False)}
    model.gain = torch.full((1,), 2.0, requires_grad=True)
    model.tables = (torch.ones(1), model.stack.count)
    model.taps = torchstray.BufferList([torch.ones(1)])
    model.styles = torchstray.BufferDict({"calm": torch.ones(1)}, persistent=False)
    return torchstray.repair(model)


def test_a_model_stored_in_version_1_is_still_repaired():
    model = torch.load(FIXTURES / "repaired-1.pt", weights_only=False)
    assert set(model.state_dict()) == {
        "gain",
        "stack.count",
        "stack.extra_0.weight",
        "heads_a.weight",
        "taps.0",
    }
    model.stack.double()
    assert model.tables[1] is model.stack.count
    model.heads["b"] = nn.Linear(1, 1, bias=False)
    assert len(list(model.double().parameters())) == 4
    assert model.tables[0].dtype == model.styles["calm"].dtype == torch.float64
    assert not model.eval().stack.extra[0].training


@pytest.mark.filterwarnings("error")
def test_a_checkpoint_of_version_1_loads():
    checkpoint, model = torch.load(FIXTURES / "checkpoint-1.pt"), build()
    model.load_state_dict(checkpoint, strict=True)
    assert torch.equal(model.heads["a"].weight, checkpoint["heads_a.weight"])


def test_a_pickle_names_only_what_never_moves():
    steps = pickletools.genops(io.BytesIO(pickle.dumps(build(), protocol=2)))
    names = {name for step, name, _ in steps if step.name == "GLOBAL" and name.startswith("torchstray")}
    assert names == {"torchstray.mend.stored restore", "torchstray BufferList", "torchstray BufferDict"}


def test_a_report_stored_in_version_1_opens():
    report = pickle.loads((FIXTURES / "report-1.pickle").read_bytes())
    (finding,) = report.findings
    assert (finding.rule, finding.path, report.ok) == ("unregistered-tensor", "mask", True)
    assert "warning[unregistered-tensor]" in str(report)
    assert "mask" in report._repr_html_()


def test_a_generator_and_properties_stored_in_version_1_open(cuda):
    stored = torch.load(FIXTURES / "simulated-1.pt", weights_only=False)
    assert (stored["properties"].name, stored["properties"].major) == ("NVIDIA A100-SXM4-80GB", 8)
    assert torch.equal(torch.rand(3, device=cuda, generator=stored["generator"]).cpu(), stored["next"])


@pytest.mark.parametrize("name", ["cuda", "cuda:0", "cuda:1"])
def test_a_simulated_generator_is_stored_with_torch_alone(name):
    with torchstray.simulate("cuda", gpus=2):
        generator = torch.Generator(name).manual_seed(3)
        data = pickle.dumps([generator, torch.cuda.default_generators[0], torch.cuda.get_device_properties()])
        assert pickle.loads(data)[0].device == torch.device(name)
        expected = torch.rand(3, device=name, generator=generator).tolist()
    assert b"torchstray" not in data
    generator, _, properties = pickle.loads(data)
    assert torch.rand(3, generator=generator).tolist() == expected
    assert (properties.major, properties.minor) == (8, 0)


def test_a_later_version_is_refused_clearly():
    with pytest.raises(ValueError, match="newer torchstray"):
        stored.restore(stored.VERSION + 1, "record")
