import torch
from torch import nn

import torchstray


class Spectrum(nn.Module):
    def forward(self, x):
        return torch.linalg.eigvals(x).abs()


def test_a_call_that_the_device_refuses_is_blamed_inside_the_model():
    (finding,) = torchstray.audit(Spectrum(), (torch.eye(2),), device="mps").findings
    assert (finding.rule, finding.line) == (
        "unsupported-operation",
        Spectrum.forward.__code__.co_firstlineno + 1,
    )
    assert finding.help == "return torch.linalg.eigvals(x.cpu()).to(x.device).abs()"
    assert not torchstray.audit(Spectrum(), (torch.eye(2),), device="cuda").findings


def test_the_call_of_audit_is_not_blamed_for_its_own_move():
    model = nn.Linear(2, 2)
    model.scale = nn.Buffer(torch.ones(2, dtype=torch.float64))
    (finding,) = torchstray.audit(model, (torch.eye(2),), device="mps").findings
    assert (finding.rule, finding.line) == ("unsupported-dtype", None)


def test_a_model_in_eval_mode_is_not_blamed_for_the_audits_backward_pass():
    assert not torchstray.audit(nn.LSTM(2, 2).eval(), (torch.eye(2),)).findings
