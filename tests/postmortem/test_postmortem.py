import textwrap

import pytest
import torch
from torch import nn

from torchstray.postmortem import annotate


def model_with(init="pass", forward="return x", before=""):
    """`torch.cat` refuses a mix on every device."""
    init, forward = (textwrap.indent(textwrap.dedent(body).strip(), " " * 8) for body in (init, forward))
    return (
        f"{textwrap.dedent(before)}\n"
        "class Block(nn.Module):\n"
        "    def __init__(self):\n        super().__init__()\n        self.fc = nn.Linear(4, 4)\n"
        f"{init}\n"
        f"    def forward(self, x):\n{forward}\n"
        "model = nn.Sequential(Block()).to(device)\n"
        "model(torch.ones(4, 4, device=device))\n"
    )


CASES = {
    "attribute": model_with(
        "self.eye = torch.eye(4)  # unregistered-tensor 0.eye\nself.unused = torch.ones(4)",
        "return torch.cat([x, self.eye])",
    ),
    "computed in the line": model_with(
        "self.eye = torch.eye(4)  # unregistered-tensor 0.eye",
        "return torch.cat([x, (self.eye * 2).float().to(x.dtype)])",
    ),
    "computed in earlier lines": model_with(
        "self.eye = torch.eye(4)  # unregistered-tensor 0.eye",
        "cos, n = self.eye.cos(), x.size(0)\ncos = cos[:n] + 1\nreturn torch.cat([x, cos])",
    ),
    "passed to a layer": model_with(
        "self.eye = torch.eye(4)  # unregistered-tensor 0.eye", "return self.fc(self.eye * 2)"
    ),
    "passed to a function": model_with(
        "self.eye = torch.eye(4)  # unregistered-tensor 0.eye",
        "return join(x, extra=self.eye * 2)",
        "def join(x, *, extra):\n    return torch.cat([x, extra])",
    ),
    "beside a scalar, an index and a moved tensor": model_with(
        """
        self.scale, self.order, self.moved = torch.tensor(2.0), torch.arange(4), torch.ones(4, 4)
        self.eye = torch.eye(4)  # unregistered-tensor 0.eye
        """,
        "return torch.cat([x[self.order] * self.scale, self.moved.to(x.device), self.eye])",
    ),
    "item of a dict": model_with(
        "self.styles = {'calm': torch.eye(4), 'loud': torch.eye(4)}  # unregistered-tensor 0.styles['loud']",
        "name = 'loud'\nreturn torch.cat([x, self.styles[name]])",
    ),
    "layer in a list": model_with(
        "self.heads = [nn.Linear(4, 4)]  # unregistered-module 0.heads[0]",
        "for head in self.heads:\n    x = head(x)",
    ),
    "trainable tensor": model_with(
        "self.w = torch.ones(4, 4, requires_grad=True)  # unregistered-parameter 0.w",
        "return torch.cat([x, self.w])",
    ),
    "distribution": model_with(
        "self.noise = torch.distributions.Normal(torch.zeros(4), 1)  # unregistered-distribution 0.noise",
        "return torch.cat([x, self.noise.sample((4,))])",
    ),
    "global": model_with(
        forward="return torch.cat([x, TABLE])", before="TABLE = torch.eye(4)  # unregistered-tensor TABLE"
    ),
    "factory in the line": model_with(
        forward="return torch.cat([x, torch.zeros(x.size(0), 4)])  # default-device-tensor"
    ),
    "factory in a variable": model_with(
        forward="noise = torch.randn(*x.shape)  # default-device-tensor\nreturn self.fc(noise * 2)"
    ),
    "factory in a function that has returned": model_with(
        forward="return torch.cat([x, mask(4)])",
        before="def mask(n):\n    ones = torch.ones(n, n)  # default-device-tensor\n    return ones.tril()",
    ),
    "remembered device": model_with(
        "self.device = 'cpu'  # stale-device 0.device",
        "return torch.cat([x, torch.ones(4, 4, device=self.device)])",
    ),
    "layer built in forward": model_with(
        forward="layer = nn.Linear(4, 4)  # module-in-forward\nreturn layer(x)"
    ),
    "dropped move": model_with(
        forward="eye = torch.eye(4)\neye.to(x.device)  # discarded-move eye\nreturn torch.cat([x, eye])"
    ),
    "under finally, over several lines": model_with(
        "self.eye = torch.eye(4)  # unregistered-tensor 0.eye\nself.other = torch.eye(4)",
        """
        try:
            return torch.cat(
                [x, self.eye]
            ).sum(self.other.dim())
        finally:
            self.other.sum()
        """,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_line_to_change_is_blamed(blamed_as_marked, device, name):
    blamed_as_marked(CASES[name], device)


def test_an_input_that_was_never_moved(blamed_as_marked, xla):
    source = """
        model = nn.Linear(4, 4).to(device)
        batch = torch.ones(2, 4)  # device-mismatch batch
        model(batch)
    """
    (finding,) = blamed_as_marked(source, xla)
    assert finding.message == "`batch` is on cpu, but meets tensors on xla:0"


def test_a_model_that_was_never_moved(error_of, xla):
    (finding,) = annotate(error_of("net = nn.Linear(4, 4)\nnet(torch.ones(2, 4, device=device))", xla))
    assert finding.help == "net.to(device)  # after this line"


def test_a_gradient_that_cannot_be_delivered(blamed_as_marked, xla):
    source = model_with("self.w = torch.ones(4, requires_grad=True)  # unregistered-parameter 0.w")
    source = source.replace("return x", "return self.fc(x) * self.w").rstrip() + ".sum().backward()"
    (finding,) = blamed_as_marked(source, xla)
    assert "invalid gradient" in finding.raises


def test_numpy_needs_the_cpu(blamed_as_marked, xla):
    (finding,) = blamed_as_marked("torch.ones(2, device=device).numpy()  # device-mismatch", xla)
    assert finding.help == "tensor.detach().cpu().numpy()"


LEFT_ON_META = """
    class Rotary(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(4, 4)
            self.angles = torch.arange(4.0)  # meta-leftover angles
        def forward(self, x):
            return {}
    with torch.device("meta"):
        model = Rotary()
    model.to_empty(device="cpu")
    model(torch.ones(2, 4))
"""


@pytest.mark.parametrize(
    "use", ["self.fc(x) * self.angles.cos()", "self.angles.to(x.device)", "x * self.angles.sum().item()"]
)
def test_an_attribute_left_on_meta(blamed_as_marked, use):
    blamed_as_marked(LEFT_ON_META.format(use))


def test_a_move_of_a_model_that_is_still_on_meta(blamed_as_marked):
    blamed_as_marked("model = nn.Linear(4, 4, device='meta')\nmodel.to('cpu')  # meta-leftover")


def test_a_run_on_meta_that_asks_for_a_value_has_no_stray(error_of):
    assert annotate(error_of(model_with(forward="return self.fc(x).sum().item()"))) == []


@pytest.mark.parametrize(
    "failure",
    [
        "x @ torch.ones(3, 3, device=device)",
        "1 / 0",
        "fail('Input type (torch.cuda.HalfTensor) and weight type (torch.cuda.FloatTensor) should be')",
        "fail('Tensors of the same index must be on the same device and the same dtype')",
    ],
)
def test_other_errors_get_no_note(error_of, failure):
    before = "def fail(text):\n    raise RuntimeError(text)"
    error = error_of(model_with("self.eye = torch.eye(4)", failure, before))
    assert annotate(error) == []
    assert not hasattr(error, "__notes__")


def test_the_cause_of_a_wrapped_error_gets_one_note(error_of):
    forward = "try:\n    x + self.eye\nexcept RuntimeError as error:\n    raise KeyError('step') from error"
    error = error_of(model_with("self.eye = torch.eye(4)", forward))
    assert len(annotate(error)) == 1
    assert annotate(error) == []
    (note,) = error.__cause__.__notes__
    assert note.startswith(
        "torchstray: error[unregistered-tensor]: `0.eye` is on cpu, but meets tensors on meta"
    )


def test_none_of_the_program_runs_again(error_of):
    source = model_with(
        "self.eye = torch.eye(4)", "return torch.cat([self.counted(x), self.eye + self.zero])"
    )
    source = source.replace(
        "    def forward",
        "    calls = []\n"
        "    def counted(self, x):\n        self.calls.append('method')\n        return x\n"
        "    @property\n    def zero(self):\n        self.calls.append('property')\n        return 0\n"
        "    def forward",
    )
    error = error_of(source)
    assert [finding.path for finding in annotate(error)] == ["0.eye"]
    assert error.__traceback__.tb_frame.f_globals["Block"].calls == ["method", "property"]


def test_code_with_no_source_is_explained_by_the_names_that_it_uses():
    source = model_with("self.eye, self.unused = torch.eye(4), torch.eye(4)", "return x + self.eye")
    with pytest.raises(RuntimeError) as caught:
        exec(source, {"torch": torch, "nn": nn, "device": "meta"})
    assert [finding.path for finding in annotate(caught.value)] == ["0.eye"]


def test_a_failure_to_explain_never_replaces_the_error(error_of, monkeypatch):
    error = error_of(CASES["attribute"])
    monkeypatch.setattr("torchstray.postmortem.explain", lambda case: 1 / 0)
    assert annotate(error) == []
    assert "could not be explained, because of ZeroDivisionError" in error.__notes__[0]
