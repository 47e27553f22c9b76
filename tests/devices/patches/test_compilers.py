import io
import warnings

import pytest
import torch
from torch import nn

from torchstray.devices.simulation import Simulation

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = torch.ones(2)

    def forward(self, x):
        return x + self.shift


@pytest.mark.parametrize(
    ("compile_", "caveat"),
    [
        (lambda model: torch.compile(model, mode="reduce-overhead"), "torch.compile ran eagerly."),
        (lambda model: torch.compile(fullgraph=True)(model.forward), "torch.compile ran eagerly."),
        (lambda model: model.compile() or model, "torch.compile ran eagerly."),
        (lambda model: torch.jit.script(model), "TorchScript ran eagerly."),
        (lambda model: torch.jit.trace(model, torch.ones(2).cuda()), "TorchScript ran eagerly."),
    ],
)
def test_compiled_code_is_still_checked(gpu, compile_, caveat):
    x = torch.ones(2, device="cuda")
    assert compile_(nn.Linear(2, 2).cuda())(x).is_cuda
    with pytest.raises(RuntimeError, match="at least two devices"):
        compile_(Shifted().cuda())(x)
    assert gpu.caveats == [caveat]


def test_a_scripted_model_can_be_saved_and_loaded(gpu):
    model, x, file = nn.Sequential(nn.Linear(2, 2), nn.ReLU()).cuda(), torch.ones(2).cuda(), io.BytesIO()
    torch.jit.script(model).save(file)
    output = torch.jit.load(io.BytesIO(file.getvalue()), map_location="cuda")(x)
    assert (output.is_cuda, output.tolist()) == (True, model(x).tolist())
    assert "Code that TorchScript had already compiled ran unchecked." in gpu.caveats


def test_control_flow_operators_run_and_give_gradients(gpu):
    x = torch.ones(3, device="cuda", requires_grad=True)
    y = torch.cond(x.sum() > 0, lambda t: t * 2, lambda t: t * 3, (x,))
    y.sum().backward()
    assert (y.device.type, x.grad.device.type, x.grad.tolist()) == ("cuda", "cuda", [2, 2, 2])
    start = torch.tensor(0, device="cuda")
    _, z = torch.while_loop(lambda i, t: i < 2, lambda i, t: (i + 1, t * 2), (start, x))
    assert (z.device.type, z.tolist()) == ("cuda", [4, 4, 4])
    assert "torch.while_loop" in gpu.caveats[-1]


@pytest.mark.parametrize("compiler", ["script", "trace"])
def test_torchscript_warns_and_answers_as_it_does_without_a_simulation(compiler):
    def observe():
        with warnings.catch_warnings(record=True, action="always") as given:
            examples = [torch.ones(2)] if compiler == "trace" else []
            module = getattr(torch.jit, compiler)(torch.nn.Tanh(), *examples)
            torch.jit.freeze(module.eval())
        names = f"`torch.jit.{compiler}`", "`torch.jit.freeze`"
        own = {str(each.message) for each in given if str(each.message).startswith(names)}
        return own, isinstance(module, torch.jit.ScriptModule), module.original_name

    expected = observe()
    with Simulation():
        assert observe() == expected
        assert not isinstance(torch.nn.Tanh(), torch.jit.ScriptModule)
