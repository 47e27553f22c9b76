import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from torchstray.devices.simulation import Simulation

GPU, CPU = torch.device("cuda:0"), torch.device("cpu")


def leaf(device="cuda"):
    return torch.ones(2, device=device, requires_grad=True)


def doubling(backward):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, scale, x):
            return x * scale

    Double.backward = staticmethod(lambda ctx, grad: (None, backward(grad)))
    return lambda x: Double.apply(2, x)


def test_gradients_are_where_their_tensors_are(two_gpus, recorder):
    host, scalar = leaf("cpu"), torch.tensor(1.0, requires_grad=True)
    first = host.cuda()
    second = first.to(1)
    loss = second.sum() + scalar
    gradients = torch.autograd.grad(loss, (host, first, second, scalar), retain_graph=True)
    assert [str(gradient.device) for gradient in gradients] == ["cpu", "cuda:0", "cuda:1", "cpu"]
    assert recorder.backwards == []
    loss.backward()
    assert (host.grad.device, scalar.grad.device, recorder.backwards) == (CPU, CPU, [1])


def test_hooks_see_the_device(gpu):
    seen = []
    layer = nn.Linear(2, 2)
    layer.weight.register_hook(lambda grad: seen.append(grad.device))
    layer.bias.register_post_accumulate_grad_hook(lambda bias: seen.append(bias.grad.device))
    layer.register_full_backward_hook(lambda module, inputs, outputs: seen.append(outputs[0].device))
    output = layer.cuda()(leaf()) * 2
    output.register_hook(lambda grad: seen.append(grad.device))
    output.grad_fn.register_hook(lambda inputs, outputs: seen.append(inputs[0].device))
    output.sum().backward()
    assert seen == [GPU] * 5


def test_a_hook_follows_its_leaf_through_a_move(gpu):
    layer, mask = nn.Linear(2, 1), torch.tensor([1.0, 0.0], device="cuda")
    layer.weight.register_hook(lambda grad: grad * mask)
    (gradient,) = torch.autograd.grad(layer.cuda()(leaf()).sum(), layer.weight)
    assert (gradient.device, gradient.tolist()) == (GPU, [[1, 0]])


def test_a_stray_in_a_hook_is_found(gpu):
    x, mask = leaf(), torch.ones(2)
    x.register_hook(lambda grad: grad * mask)
    with pytest.raises(RuntimeError, match="at least two devices"):
        x.sum().backward()


def test_a_hook_may_not_move_the_gradient(gpu):
    x = leaf()
    x.register_hook(lambda grad: grad.cpu())
    with pytest.raises(RuntimeError, match=r"was torch\.cuda\.FloatTensor got torch\.FloatTensor"):
        x.sum().backward()


def test_a_seed_must_be_on_the_device(gpu):
    with pytest.raises(RuntimeError, match="expected device cuda:0 but got cpu"):
        (leaf() * 2).backward(torch.ones(2))


@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (lambda grad: grad * torch.full((2,), 2.0), "at least two devices"),
        (lambda grad: grad * torch.from_numpy(np.full(2, 2, "f")), "at least two devices"),
        (
            lambda grad: grad.cpu() * 2,
            "Function DoubleBackward returned an invalid gradient at index 0 - expected device cuda:0 but",
        ),
    ],
)
def test_a_stray_in_a_custom_backward(gpu, recorder, backward, message):
    with pytest.raises(RuntimeError, match=message):
        doubling(backward)(leaf()).sum().backward()
    gpu.continue_on_mismatch = True
    x = leaf()
    doubling(backward)(x).sum().backward()
    assert (x.grad.device, x.grad.tolist(), len(recorder.mismatches)) == (GPU, [2, 2], 2)


def test_a_sound_custom_function_passes_gradcheck(gpu):
    function = doubling(lambda grad: grad * torch.full((2,), 2.0, device=grad.device))
    x = leaf().double().detach().requires_grad_()
    assert torch.autograd.gradcheck(function, x)
    assert torch.autograd.gradgradcheck(torch.sin, x)


def test_a_library_operator_runs_its_backward_as_it_ran_its_forward(gpu):
    with torch.library._scoped_library("torchstray_test", "FRAGMENT") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: x * 2, "CompositeExplicitAutograd")
        torch.library.register_autograd(
            "torchstray_test::twice",
            lambda ctx, grad: grad * torch.full((2,), 2.0, device=ctx.device),
            setup_context=lambda ctx, inputs, output: setattr(ctx, "device", inputs[0].device),
            lib=library,
        )
        x = leaf()
        doubling(lambda grad: grad * 2)(torch.ops.torchstray_test.twice(x)).sum().backward()
    assert (x.grad.device, x.grad.tolist()) == (GPU, [4, 4])


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_gives_the_cpu_gradients(reentrant):
    def gradient(device):
        torch.manual_seed(0)
        block = nn.Sequential(nn.Linear(2, 8), nn.Dropout(), nn.LayerNorm(8), nn.Linear(8, 1)).to(device)
        x = leaf(device)
        checkpoint(block, x, use_reentrant=reentrant).sum().backward()
        return x.grad.tolist()

    expected = gradient("cpu")
    with Simulation():
        assert gradient("cuda") == expected


def test_saved_tensor_hooks_see_the_device(gpu, recorder):
    x = leaf()
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        loss = x.exp().sum()
    loss.backward()
    assert (loss.device, x.grad.device) == (GPU, GPU)
    assert recorder.transfers == [("cuda:0", "cpu"), ("cpu", "cuda:0")]


def test_batched_gradients_are_on_the_device(gpu):
    x = torch.ones(3, dtype=torch.double, device="cuda", requires_grad=True)
    (rows,) = torch.autograd.grad(x * x, x, torch.eye(3, device="cuda"), is_grads_batched=True)
    functional = torch.autograd.functional
    results = [
        rows,
        functional.jacobian(torch.sin, x, vectorize=True),
        functional.jacobian(torch.sin, x, vectorize=True, strategy="forward-mode"),
        functional.hessian(lambda x: x.pow(3).sum(), x, vectorize=True),
    ]
    assert {result.device for result in results} == {x.device}
    assert torch.autograd.gradcheck(torch.sin, (x,), check_batched_grad=True)
