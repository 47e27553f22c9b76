import pytest
import torch
from torch._subclasses import FakeTensorMode

from torchstray.devices.errors import NotSimulatedError


def test_a_fake_tensor_goes_with_any_device_and_has_a_backward(gpu):
    real = torch.ones(3, device="cuda", requires_grad=True)
    with FakeTensorMode() as mode:
        fake = mode.from_tensor(real)
        (fake * torch.ones(3, device="cuda")).sum().backward()
        assert fake.grad.shape == real.shape


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_opcheck_passes_a_right_operator_and_fails_a_wrong_one(gpu, device):
    @torch.library.custom_op(f"test_fake_tensors::twice_{device}", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(torch.empty_like)
    twice.register_autograd(lambda ctx, gradient: gradient * 2)
    x = torch.ones(3, device=device, requires_grad=True)
    assert set(torch.library.opcheck(twice, (x,)).values()) == {"SUCCESS"}
    twice.register_fake(lambda x: x.new_empty(7))
    with pytest.raises(Exception, match="test_faketensor failed"):
        torch.library.opcheck(twice, (x,))


@pytest.mark.slow
def test_opcheck_of_a_kernel_that_only_cuda_has_is_not_simulated(gpu):
    @torch.library.custom_op("test_fake_tensors::only_cuda", mutates_args=(), device_types="cuda")
    def only_cuda(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    with pytest.raises(Exception, match="test_schema failed") as failure:
        torch.library.opcheck(only_cuda, (torch.ones(3, device="cuda"),))
    assert isinstance(failure.value.__cause__, NotSimulatedError)
