import pytest
import torch
from torch import nn

from torchstray.devices.events import Observer


def test_a_cpu_tensor_that_needs_gradients_fails_only_in_backward(xla):
    loss = (torch.ones(2, device="xla") * torch.ones(2, requires_grad=True)).sum()
    message = "MulBackward0 returned an invalid gradient at index 1 - expected device cpu but got xla:0"
    with pytest.raises(RuntimeError, match=message):
        loss.backward()


def test_carrying_on_in_backward_blames_the_stray_and_fills_its_gradient(xla):
    blamed = []

    class Blame(Observer):
        def on_mismatch(self, mismatch):
            blamed.extend(operand.tensor for operand in mismatch.misplaced)

    xla.observers.append(Blame())
    xla.continue_on_mismatch = True
    stray = torch.ones(2, requires_grad=True)
    loss = (stray * torch.full((2,), 3.0, device="xla")).sum()
    assert not blamed
    loss.backward()
    assert [id(tensor) for tensor in blamed] == [id(stray)]
    assert stray.grad.tolist() == [3, 3]


def test_a_gradient_that_is_not_asked_for_does_no_harm(xla):
    weight = torch.ones(2, device="xla", requires_grad=True)
    [gradient] = torch.autograd.grad((weight * torch.ones(2, requires_grad=True)).sum(), weight)
    assert gradient.is_xla


def test_a_batch_norm_left_on_the_cpu_runs_and_never_learns_its_statistics(xla):
    norm = nn.BatchNorm1d(2, affine=False)
    assert norm(torch.rand(4, 2, device="xla") + 1).is_xla
    assert norm.running_mean.tolist() == [0, 0]


@pytest.mark.parametrize(("dtype", "name"), [(torch.long, "torch.LongTensor"), (torch.bool, "CPUBoolType")])
def test_the_error_names_the_type_of_the_cpu_tensor(xla, dtype, name):
    with pytest.raises(RuntimeError, match=f"Expected XLA tensor. Got: {name}$"):
        torch.eq(torch.ones(2, dtype=dtype, device="xla"), torch.ones(2, dtype=dtype))
