import copy
import functools

import pytest
import torch
from torch import nn

from torchstray import audit, move, repair, simulate


def closure(mask):
    return lambda module, args, output: output * mask


def default(given):
    return lambda module, args, output, mask=given: output * mask


def masked(module, args, output, mask):
    return output * mask


class Masker:
    def __init__(self, mask):
        self.mask, self.history = mask, torch.zeros(5)

    def __call__(self, module, args, output):
        return output * self.mask


HOOKS = [
    closure,
    default,
    Masker,
    lambda mask: Masker(mask).__call__,
    lambda mask: functools.partial(masked, mask=mask),
]


def hooked(make):
    model = nn.Sequential(nn.Linear(2, 2))
    return model, model[0].register_forward_hook(make(torch.tensor([0.0, 1.0])))


@pytest.mark.parametrize("make", HOOKS)
def test_a_move_carries_the_tensor_of_a_hook(make):
    model, handle = hooked(make)
    repair(model, torch.ones(2)).half()
    output = model(torch.ones(2).half())
    assert (output.dtype, output[0].item()) == (torch.float16, 0)
    handle.remove()
    assert model(torch.ones(2).half())[0] != 0


@pytest.mark.parametrize("make", HOOKS)
def test_an_audit_names_the_tensor_of_a_hook(make):
    model, _ = hooked(make)
    (finding,) = audit(model).findings
    assert "mask`, which the hook" in finding.message
    assert audit(model, torch.ones(2)).errors
    assert not audit(repair(model), torch.ones(2)).findings
    assert model(torch.ones(2)).dtype == torch.float32


def test_a_move_carries_the_tensor_of_a_gradient_hook():
    with simulate():
        model, keep = nn.Linear(2, 2), torch.eye(2)
        model.weight.register_hook(lambda gradient: gradient * keep)
        move(model, "cuda")(torch.ones(2, device="cuda")).sum().backward()
        assert model.weight.grad.tolist() == [[1, 0], [0, 1]]
        keep = torch.zeros(2, 2, device="cuda")  # It is still the hook's variable.
        model(torch.ones(2, device="cuda")).sum().backward()
        assert model.weight.grad.tolist() == [[1, 0], [0, 1]]


def test_moving_a_copy_leaves_the_hook_of_the_original_alone():
    model = hooked(closure)[0]
    move(copy.deepcopy(model), torch.float64)
    assert model(torch.ones(2)).dtype == torch.float32


def test_what_a_hook_collects_or_keeps_on_the_cpu_stays():
    model, total, outputs, teacher = nn.Linear(2, 2), torch.zeros(2), [torch.ones(2)], nn.Linear(2, 2)
    masker = Masker(torch.ones(2))
    model.register_forward_hook(lambda module, args, output: total.add_(output.cpu()))
    model.register_forward_hook(lambda module, args, output: outputs.append(teacher(output)))
    assert not audit(model).findings
    model.register_forward_hook(masker)
    move(model, torch.float64)
    assert {each.dtype for each in (total, outputs[0], teacher.weight, masker.history)} == {torch.float32}
