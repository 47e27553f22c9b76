"""Sizes here would be survivable if they were real, so that a fault fails a test and not the machine."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

from torchstray.devices.errors import NotSimulatedError
from torchstray.state.values import has_real_values, hollow_of


def activations(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="cuda").normal_()


def integers(end, *shape):
    return torch.randint(end, shape, device="cuda")


def test_weights_gradients_and_optimizer_state_are_hollow():
    layer = nn.Linear(512, 512).cuda()
    optimizer = torch.optim.AdamW(layer.parameters())
    layer(activations(256, 512)).square().mean().backward()
    optimizer.step()
    large = [layer.weight, layer.weight.grad, optimizer.state[layer.weight]["exp_avg"]]
    assert all(hollow_of(each) and each.is_cuda and each.shape == (512, 512) for each in large)
    assert optimizer.state[layer.weight]["step"] == 1


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda weights: torch.optim.Adam(weights, fused=True),
        lambda weights: torch.optim.AdamW(weights, foreach=True),
        lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9, fused=True),
        torch.optim.Adafactor,
    ],
)
def test_a_step_counts_as_a_write(optimizer):
    weight = nn.Parameter(activations(512, 512))
    before = hollow_of(weight).seed
    weight.sum().backward()
    optimizer([weight]).step()
    assert hollow_of(weight).seed != before


def test_a_copy_has_the_same_values():
    tensor = activations(512, 512)
    assert tensor.cpu().clone()[3, :8].tolist() == tensor.t()[:8, 3].tolist()


def test_small_tensors_and_integers_stay_real():
    tokens = torch.arange(300_000).cuda()
    assert (tokens % 7 == 0).sum() == 42_858
    assert torch.tensor([2.0, 3.0]).cuda().prod() == 6


def test_what_comes_from_a_hollow_tensor_is_not_real():
    assert not has_real_values(activations(512, 512).mean() + 1)


def test_strides_are_true():
    images = activations(8, 64, 32, 32).contiguous(memory_format=torch.channels_last)
    result = nn.Conv2d(64, 64, 3).cuda()(images)
    assert result.is_contiguous(memory_format=torch.channels_last)
    with pytest.raises(RuntimeError, match="view size is not compatible"):
        result.view(8, -1)


def _write_to_a_saved_result():
    result = activations(512, 512).requires_grad_().sigmoid()
    result.mul_(2).sum().backward()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: activations(512, 512) @ activations(511, 512), "cannot be multiplied"),
        (lambda: activations(512, 512) + activations(512, 511), "must match the size"),
        (lambda: torch.cat([activations(512, 512), activations(512, 511)]), "Sizes of tensors must match"),
        (lambda: nn.Conv2d(3, 8, 3).cuda()(activations(8, 4, 64, 64)), "to have 3 channels"),
        (lambda: F.cross_entropy(activations(512, 512), integers(9, 511)), "batch_size"),
        (lambda: activations(512, 512).half() @ activations(512, 512), "same dtype"),
        (lambda: nn.Conv2d(3, 8, 3).cuda()(activations(8, 3, 64, 64).double()), "should be the same"),
        (lambda: F.cross_entropy(activations(512, 512), activations(512)), "Long|'Float'"),
        (lambda: activations(512, 512).argsort().mean(), "dtype"),
        (lambda: activations(512, 512)[activations(4)], "indices"),
        (lambda: F.embedding(integers(9, 4) + 512, activations(512, 512)), "out of range"),
        (lambda: F.cross_entropy(activations(512, 512), integers(9, 512) + 512), "out of bounds"),
        (lambda: activations(512, 512) + torch.empty(512, 512), "same device"),
        (_write_to_a_saved_result, "modified by an inplace operation"),
    ],
)
def test_errors_are_those_of_real_tensors(call, message):
    with pytest.raises((RuntimeError, IndexError, ValueError), match=message):
        call()


def test_a_product_with_a_sparse_matrix_is_skipped():
    edges = torch.eye(200).to_sparse().cuda()
    features = activations(200, 1024).requires_grad_()
    result = torch.sparse.mm(edges, features)
    result.sum().backward()
    assert hollow_of(result)
    assert result.shape == features.grad.shape


def test_another_thread_gets_hollow_tensors():
    made = []
    thread = threading.Thread(target=lambda: made.append(torch.empty(512, 512)))
    thread.start()
    thread.join()
    assert hollow_of(made[0])


class Images(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.randn(3, 256, 256), index


def test_a_worker_sends_hollow_images_and_real_labels():
    [(images, labels)] = DataLoader(Images(), batch_size=4, num_workers=1)
    assert hollow_of(images)
    assert labels.tolist() == [0, 1, 2, 3]


def test_an_operator_with_only_a_fake_kernel_gives_results():
    with torch.library._scoped_library("hollow_test", "DEF") as library:
        library.define("doubled(Tensor x) -> Tensor")
        library.impl("doubled", lambda x: x.new_empty(2 * len(x)), "Meta")
        result = torch.ops.hollow_test.doubled(torch.ones(3, device="cuda"))
    assert (result.shape, result.is_cuda) == ((6,), True)


def test_an_operator_that_cannot_be_skipped_is_not_run_on_gigabytes():
    with torch.library._scoped_library("hollow_test", "DEF") as library:
        library.define("opaque(Tensor x) -> Tensor")
        library.impl("opaque", lambda x: x.new_zeros(()), "CPU")
        assert torch.ops.hollow_test.opaque(activations(512, 512)).shape == ()
        with pytest.raises(NotSimulatedError, match="register_fake"):
            torch.ops.hollow_test.opaque(activations(2**15, 2**15))
