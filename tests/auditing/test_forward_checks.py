"""What the call of a trial run does wrong, although the device refuses none of it."""

from pathlib import Path

import pytest
import torch
from torch import nn

from torchstray import audit

X = torch.ones(2, 4)
SCALE = torch.ones(4)
PRIOR = torch.distributions.Normal(torch.zeros(4), torch.ones(4))


class Constants:
    MEAN = torch.ones(4)


class ReplayBuffer:
    def __init__(self):
        self.keys = torch.ones(4)


def model_with(forward, **attributes):
    model = type("Model", (nn.Module,), {"forward": forward})()
    model.layer = nn.Linear(4, 4)
    for name, value in attributes.items():
        setattr(model, name, value)
    return model


def blamed(model, **options):
    """The rule of each error, and the text of its line."""
    lines = Path(__file__).read_text().splitlines()
    return [
        (f.rule, lines[f.line - 1].strip() if f.line else f.path)
        for f in audit(model, (X,), **options).errors
    ]


def test_a_layer_that_each_call_replaces():
    def forward(self, x):
        self.head = nn.Linear(4, 2).to(x.device)
        return self.head(x)

    assert blamed(model_with(forward)) == [("module-in-forward", "self.head = nn.Linear(4, 2).to(x.device)")]


def test_a_layer_that_the_first_call_builds_and_keeps_is_a_warning(verdicts):
    def forward(self, x):
        self.head = self.head or nn.Linear(4, 2, bias=False).to(x.device)
        return self.head(x)

    assert verdicts(audit(model_with(forward, head=None), (X,))) == {"warning module-in-forward head.weight"}


def test_a_parameter_made_on_the_device_in_a_call():
    def forward(self, x):
        return x * nn.Parameter(torch.ones(4, device=x.device))

    assert [rule for rule, _ in blamed(model_with(forward))] == ["module-in-forward"]


def test_an_output_that_is_left_on_the_cpu_unless_that_is_meant():
    def forward(self, x):
        out = torch.zeros(2, 4)
        out[:] = self.layer(x)
        return out

    assert blamed(model_with(forward)) == [("default-device-tensor", "out = torch.zeros(2, 4)")]
    assert not audit(model_with(lambda self, x: self.layer(x).cpu()), (X,)).findings


def test_a_tensor_made_in_the_default_dtype():
    def forward(self, x):
        start = torch.zeros(4, device=x.device)
        return self.layer(x + start)

    expected = [("default-device-tensor", "start = torch.zeros(4, device=x.device)")]
    assert blamed(model_with(forward), dtype=torch.bfloat16) == expected
    assert not blamed(model_with(forward))


def test_dropout_that_eval_misses():
    hidden = model_with(lambda self, x: self.drops[0](x), drops=[nn.Dropout()])
    assert [f.path for f in audit(hidden, (X,)).errors] == ["drops[0]"]
    assert hidden.training
    assert [rule for rule, _ in blamed(model_with(lambda self, x: nn.Dropout()(x)))] == ["module-in-forward"]
    assert not blamed(model_with(lambda self, x: nn.Dropout().train(self.training)(x)))


@pytest.mark.parametrize("args", [None, (X,)])
def test_a_buffer_that_needs_gradients(args, verdicts):
    model = model_with(lambda self, x: x * self.gain)
    model.register_buffer("gain", torch.ones(4, requires_grad=True))
    assert verdicts(audit(model, args)) == {"error unregistered-parameter gain"}


def test_a_constant_that_only_a_gradient_hook_reads():
    model = model_with(lambda self, x: self.layer(x), mask=torch.ones(4, 4))
    hook = model.layer.weight.register_hook(lambda gradient: gradient * model.mask)
    assert [f.path for f in audit(model, (X,)).errors] == ["mask"]
    hook.remove()
    assert not audit(model, (X,)).errors


def test_what_no_module_owns_is_blamed_where_it_is_defined():
    head = nn.Linear(4, 4)

    def forward(self, x, scale=SCALE):
        x = PRIOR.log_prob(x - Constants.MEAN)
        x = x * scale
        return head(x)

    assert [(rule, line.partition("=")[0].strip()) for rule, line in blamed(model_with(forward))] == [
        ("unregistered-distribution", "PRIOR"),
        ("unregistered-tensor", "MEAN"),
        ("unregistered-module", "head"),
        ("unregistered-tensor", "def forward(self, x, scale"),
    ]


def test_a_tensor_in_a_helper_that_the_walk_does_not_enter():
    def forward(self, x):
        return x * self.memory.keys

    assert [f.path for f in audit(model_with(forward, memory=ReplayBuffer()), (X,)).errors] == ["memory.keys"]


def test_a_generator_for_the_cpu():
    def forward(self, x):
        return x + torch.randn(4, generator=self.source, device=x.device)

    assert [f.path for f in audit(model_with(forward, source=torch.Generator()), (X,)).errors] == ["source"]
