"""A trace that is run on another device than it was made on."""

import pytest

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
MODEL = """
class Net(nn.Linear):
    def forward(self, x):
        return super().forward({})
"""
OFFSET = "x + torch.arange(4, device=x.device)"


@pytest.mark.parametrize(
    "value",
    [
        OFFSET,
        "torch.cat([x[:1], torch.zeros(1, 4, device=x.device)])",
        "torch.ones(2, 4).to(x)",
        "x.to(self.weight.device)",
    ],
)
def test_the_trace_is_blamed_and_its_help_works(as_marked, value):
    program = MODEL.format(value) + "{}\ntraced.cuda()(ones())\n"
    line = "traced = torch.jit.trace(Net(4, 2), (torch.ones(2, 4),))  # error: frozen-device"
    (finding,) = as_marked(program.format(line))
    assert "the tensor made at train.py:" in finding.message
    as_marked(program.format(finding.help))


@pytest.mark.parametrize(
    "value",
    [
        "torch.ones_like(x) + x.new_zeros(4)",
        "x.float() * x.size(0)",
        "x[torch.arange(2, device=x.device)]",
        "x * torch.tensor(2.0, device=x.device)",
        "x + torch.ones(4).type_as(x)",
    ],
)
def test_a_trace_that_works_anywhere(as_marked, value):
    as_marked(MODEL.format(value) + "torch.jit.trace(Net(4, 2), torch.ones(2, 4)).cuda()(ones())")


def test_a_function_and_a_second_gpu(as_marked):
    source = """
        shift = torch.jit.trace(lambda x: x + torch.ones(4).to(x), ones())  # error: frozen-device
        shift(ones())
        shift(ones().to("cuda:1"))
    """
    (finding,) = as_marked(source, gpus=2)
    assert finding.message.endswith("on cuda:0, but is run on cuda:1")


@pytest.mark.parametrize(("device", "mark"), [("cpu", "  # error: frozen-device"), ("cuda", "")])
def test_a_trace_from_a_file(as_marked, tmp_path, device, mark):
    file = str(tmp_path / "net.pt")
    as_marked(
        MODEL.format(OFFSET)
        + f"torch.jit.trace(Net(4, 2).to({device!r}), ones().to({device!r})).save({file!r})\n"
        + f"torch.jit.load({file!r}, 'cuda')(ones()){mark}\n"
    )


@pytest.mark.parametrize(
    "call",
    [
        "trace(net, example)",
        "trace(net, example_kwarg_inputs={'x': example})",
        "trace_module(net, {'forward': [example]})",
    ],
)
def test_an_example_that_was_left_on_the_cpu(run, call):
    source = f"net = Net(4, 2).cuda()\nexample = torch.ones(2, 4)\ntorch.jit.{call}(ones())"
    (finding,) = run(MODEL.format(OFFSET) + source).report.errors
    assert finding.rule == "device-mismatch"
