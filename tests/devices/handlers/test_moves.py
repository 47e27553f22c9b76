import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

GPU = torch.device("cuda:0")

UPLOADS = [
    lambda x: x.cuda(),
    lambda x: x.cuda(0, non_blocking=True),
    lambda x: x.to("cuda"),
    lambda x: x.to(0),
    lambda x: x.to(torch.device(0), torch.float64),
    lambda x: x.to(dtype=torch.float32, device="cuda:0"),
    lambda x: x.to(torch.empty(0, device="cuda")),
    lambda x: torch.ops.aten.to.device(x, GPU, torch.float32),
    lambda x: torch.ops.aten.to.dtype_layout(x, device=GPU),
    lambda x: x.type_as(torch.empty(0, device="cuda")),
    lambda x: x.type("torch.cuda.FloatTensor"),
    lambda x: x.type(torch.cuda.DoubleTensor),
    lambda x: torch.as_tensor(x, device="cuda"),
    lambda x: torch.as_tensor(x.numpy(), device="cuda"),
    lambda x: torch.asarray(x, device="cuda"),
    lambda x: torch.tensor(x.tolist(), device="cuda"),
    lambda x: torch.cuda.FloatTensor(x.numpy()),
    lambda x: torch.empty(0, device="cuda").new_tensor(x.tolist()),
    lambda x: torch.empty(2, device="cuda").copy_(x),
]


@pytest.mark.parametrize("upload", UPLOADS)
def test_an_upload_copies_and_is_reported(gpu, recorder, upload):
    source = torch.ones(2)
    result = upload(source)
    source.zero_()
    assert (source.device.type, result.device, result.tolist()) == ("cpu", GPU, [1, 1])
    assert recorder.transfers == [("cpu", "cuda:0")]


def test_a_move_to_the_same_device_is_no_copy(gpu, recorder):
    x = torch.ones(2, device="cuda")
    assert all(same is x for same in (x.cuda(), x.to(GPU), x.to(x), torch.as_tensor(x), x.to(None, None)))
    assert x.to(torch.float64).device == x.to(copy=True).device == x.type(torch.int32).device == GPU
    assert recorder.transfers == []


def test_downloads(gpu, recorder):
    x = torch.ones(2, device="cuda")
    results = [x.cpu(), x.to("cpu"), x.type(torch.FloatTensor), x.type_as(torch.ones(1)), torch.empty(2)]
    results[-1][:] = x
    assert not any(result.is_cuda for result in results)
    assert recorder.transfers == [("cuda:0", "cpu")] * 5


def test_a_module_keeps_its_parameters_and_moves_their_gradients(gpu):
    layer = nn.Linear(2, 2)
    layer(torch.ones(2)).sum().backward()
    weight = layer.weight
    layer.to("cuda")
    assert layer.weight is weight
    assert (weight.device, weight.grad.device) == (GPU, GPU)
    layer.to(torch.zeros(1, dtype=torch.float64))
    assert (weight.is_cuda, weight.grad.is_cuda, weight.dtype) == (False, False, torch.float64)
    assert layer.to(0).weight.device == GPU


def test_meta_is_real(gpu):
    with torch.device("meta"):
        layer = nn.Linear(2, 2)
    assert layer(torch.ones(2, device="cuda").to("meta")).is_meta
    with pytest.raises(NotImplementedError, match="Cannot copy out of meta tensor"):
        layer.to("cuda")
    assert layer.to_empty(device="cuda").weight.device == GPU


def test_default_devices(gpu):
    with torch.device("cuda"):
        assert nn.Linear(2, 2).weight.device == torch.tensor([1]).device == GPU
    torch.set_default_device("cuda")
    assert torch.arange(2).device == torch.get_default_device() == GPU
    assert not torch.zeros_like(torch.ones(1, device="cpu")).is_cuda
    with torch.device("meta"):
        assert torch.ones(1).is_meta
    torch.set_default_device(None)
    assert not torch.ones(1).is_cuda


def test_factories_take_no_device_from_their_arguments(gpu):
    x = torch.ones(2, device="cuda")
    assert not torch.tensor([x[0], x[1]]).is_cuda
    assert not torch.zeros_like(x, device="cpu").is_cuda
    assert torch.zeros_like(x).is_cuda
    assert torch.tensor([1.0], device="cuda", requires_grad=True).is_leaf


def test_several_devices(two_gpus):
    with torch.cuda.device(1):
        second = torch.ones(2).cuda()
    assert (second.get_device(), torch.ones(1).cuda().get_device(), torch.ones(1).get_device()) == (1, 0, -1)
    with pytest.raises(RuntimeError, match="at least two devices"):
        second + second.to(0)
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        second.to("cuda:2")


def test_pinning(gpu):
    x = torch.ones(2)
    assert [t.is_pinned() for t in (x.pin_memory(), torch.empty(2, pin_memory=True), x)] == [
        True,
        True,
        False,
    ]
    with pytest.raises(RuntimeError, match="only dense CPU tensors can be pinned"):
        x.cuda().pin_memory()


def test_a_gradient_from_another_device_cannot_be_assigned(gpu):
    with pytest.raises(
        RuntimeError, match="gradient with device type 'cpu' to a tensor with device type 'cuda'"
    ):
        torch.ones(2, device="cuda", requires_grad=True).grad = torch.ones(2)


HOST_ONLY = [
    (lambda x: x.numpy(), "can't convert cuda:0 device type tensor to numpy"),
    (np.asarray, "can't convert cuda:0 device type tensor to numpy"),
    (lambda x: pack_padded_sequence(torch.ones(2, 2).cuda(), x), "but got 1D cuda:0 Long tensor"),
    (lambda x: torch.ones(4).cuda().tensor_split(x), "to be on cpu, but it's on cuda:0"),
]


@pytest.mark.parametrize(("use", "message"), HOST_ONLY)
def test_arguments_that_must_be_on_the_cpu(gpu, recorder, use, message):
    x = torch.tensor([2, 1])
    use(x)
    with pytest.raises((RuntimeError, TypeError), match=message):
        use(x.cuda())
    gpu.continue_on_mismatch = True
    use(x.cuda())
    assert [mismatch[1:] for mismatch in recorder.mismatches] == [(["cuda:0"], "cpu")] * 2


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
def test_packed_sequences_keep_their_lengths_on_the_cpu(gpu, layer):
    packed = pack_padded_sequence(
        torch.ones(3, 2, 4, device="cuda"), torch.tensor([2, 3]), enforce_sorted=False
    )
    output, lengths = pad_packed_sequence(layer(4, 2).cuda()(packed)[0])
    assert (output.device, lengths.is_cuda, lengths.tolist()) == (GPU, False, [2, 3])
