import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import cpp_extension

from torchstray.devices.errors import NotSimulatedError


def test_queries(two_gpus):
    assert (torch.cuda.is_available(), torch.cuda.device_count(), torch.cuda.is_initialized()) == (
        True,
        2,
        False,
    )
    assert "A100" in torch.cuda.get_device_name(1)
    assert (torch.cuda.get_device_capability(), torch.cuda.is_bf16_supported()) == ((8, 0), True)
    assert torch.cuda.mem_get_info()[1] == torch.cuda.get_device_properties("cuda:0").total_memory
    assert "Allocated memory" in torch.cuda.memory_summary()
    assert (
        torch.cuda.max_memory_allocated()
        >= torch.cuda.memory_allocated()
        == torch.accelerator.memory_allocated()
    )
    assert torch.backends.cudnn.version() > 9000
    with pytest.raises(AssertionError, match="Invalid device id"):
        torch.cuda.get_device_name(2)


def test_the_accelerator_is_cuda(two_gpus):
    assert (torch.accelerator.current_accelerator().type, torch.accelerator.device_count()) == ("cuda", 2)
    assert torch.get_device_module() is torch.cuda
    with torch.accelerator.device_index(1):
        assert torch.cuda.current_device() == torch.accelerator.current_stream().device_index == 1
    torch.accelerator.synchronize()
    assert torch.accelerator.current_device_index() == 0


@pytest.mark.parametrize("new_stream", [lambda: torch.cuda.Stream(), lambda: torch.Stream("cuda")])
def test_streams_and_events(gpu, new_stream):
    side, start, end = (
        new_stream(),
        torch.cuda.Event(enable_timing=True),
        torch.Event("cuda", enable_timing=True),
    )
    start.record()
    with torch.cuda.stream(side):
        assert torch.cuda.current_stream() == side
        torch.ones(2, device="cuda").record_stream(side)
    torch.cuda.current_stream().wait_stream(side)
    side.record_event(end).synchronize()
    assert torch.cuda.current_stream() == torch.cuda.default_stream() != side
    assert start.elapsed_time(end) > 0
    assert isinstance(side, torch.cuda.Stream)


@pytest.mark.parametrize("backend", [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION])
def test_attention_runs_whichever_kernel_is_chosen(gpu, backend):
    x = torch.ones(1, 1, 2, 8, device="cuda").half()
    with sdpa_kernel(backend):
        assert F.scaled_dot_product_attention(x, x, x).is_cuda
        assert not torch.backends.cuda.math_sdp_enabled()


@pytest.mark.parametrize(
    ("use", "what"),
    [
        (lambda: torch.cuda.CUDAGraph(), "CUDA graphs"),
        (lambda: torch.cuda.make_graphed_callables(torch.sin, ()), "CUDA graphs"),
        (lambda: cpp_extension.load("fused", ["fused.cpp", "kernel.cu"]), "CUDA extensions"),
        (lambda: cpp_extension.load_inline("fused", "", cuda_sources="..."), "CUDA extensions"),
    ],
)
def test_what_needs_a_real_gpu_says_so(gpu, use, what):
    with pytest.raises(NotSimulatedError, match=f"cannot simulate {what}"):
        use()


def test_the_profiler_records_the_cpu(gpu, capfd):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.ones(2, device="cuda").exp()
    assert "aten::exp" in profile.key_averages().table()
    assert "Failed to record" not in capfd.readouterr().err
    assert gpu.caveats == ["torch's profiler recorded only the CPU."]


def test_a_call_that_escapes_the_mode_stops_before_the_driver(gpu):
    with torch._C.DisableTorchFunction(), pytest.raises(NotSimulatedError, match="uses CUDA from C"):
        torch.ones(1, device="cuda")


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)
        self.scale = torch.ones(2)

    def forward(self, x):
        return self.layer(x) * self.scale


def test_data_parallel(two_gpus):
    model, batch = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2).eval()).cuda(), torch.randn(4, 2)
    expected = torch.autograd.grad(model(batch.cuda()).sum(), model[0].weight)[0]
    output = nn.DataParallel(model)(batch)
    output.sum().backward()
    assert str(output.device) == "cuda:0"
    torch.testing.assert_close(model[0].weight.grad, expected)


def test_data_parallel_does_not_replicate_a_plain_attribute(two_gpus):
    model = Scaled().cuda()
    model.scale = model.scale.cuda()
    with pytest.raises(RuntimeError, match=r"(?s)replica 1 on device 1.*at least two devices"):
        nn.DataParallel(model)(torch.ones(4, 2))


def test_cudnn_accepts_what_it_does_on_a_gpu(gpu):
    x, is_acceptable = torch.ones(1, 1, 2, device="cuda"), torch.backends.cudnn.is_acceptable
    assert [is_acceptable(each) for each in (x, x.cpu(), x.long())] == [True, False, False]
    assert nn.LSTM(2, 2).cuda()(x)[0].is_cuda


def test_the_cache_of_fft_plans(two_gpus):
    cache = torch.backends.cuda.cufft_plan_cache
    cache[1].max_size = 8
    cache.clear()
    assert (cache.size, cache.max_size, cache[1].max_size) == (0, 4096, 8)


def test_a_gpus_memory_is_shared(gpu):
    assert (torch.ones(1).cuda().is_shared(), torch.ones(1).is_shared()) == (True, False)
