import gc
import weakref

import pytest
import torch
from torch.nn import functional as F

from torchstray.devices.simulation import Simulation


def operands():
    hosted = {"c": torch.rand(2, 2), "c0": torch.rand(()), "ci": torch.tensor([1, 0]), "cv": torch.rand(2)}
    hosted["cm"] = torch.eye(2).bool()
    on_gpu = {f"d{name[1:]}": tensor.cuda() for name, tensor in hosted.items()}
    return hosted | on_gpu | {"e": torch.rand(2, 2, device="cuda:1")}


@pytest.mark.parametrize(
    ("expression", "blamed"),
    [
        ("d + c", "c"),
        ("c * d", "c"),
        ("c.add_(d)", "c"),
        ("c0.add_(d0)", "c0"),
        ("c[di]", "c"),
        ("d.__setitem__(ci, c)", "c"),
        ("torch.add(d, c0, out=c)", "c"),
        ("torch.addcmul(d, c, c0)", "c"),
        ("torch.where(cm, d, c0)", "cm"),
        ("d.masked_fill(cm, c0)", "cm"),
        ("c.masked_fill(dm, c0)", "c"),
        ("d.clamp(min=c0)", "c0"),
        ("F.linear(d, c, cv)", "c cv"),
        ("F.linear(d[None], d, cv)", "cv"),
        ("F.embedding(di, c)", "c"),
        ("F.cross_entropy(d, di, weight=cv)", "cv"),
        ("F.binary_cross_entropy_with_logits(d, c, pos_weight=c0)", "c"),
        ("torch.einsum('ij,jk->ik', d, c)", "c"),
        ("torch.meshgrid(dv, cv, indexing='ij')", "cv"),
        ("torch.stack([d, c])", "c"),
        ("torch._foreach_add([d, cv], [c, cv])", "c"),
        ("d.set_(c)", "c"),
        ("d @ e", "e"),
    ],
)
def test_blames_only_what_has_to_move(mismatches, expression, blamed):
    names = operands()
    eval(expression, {"torch": torch, "F": F}, names)
    [mismatch] = mismatches
    assert [id(operand.tensor) for operand in mismatch.misplaced] == [id(names[n]) for n in blamed.split()]
    assert mismatch.device == torch.device("cuda:0")


def test_carrying_on_puts_the_result_on_the_gpu(mismatches):
    assert torch.ones(2, 2)[torch.tensor([0], device="cuda")].is_cuda


def test_a_refused_call_writes_nothing():
    with Simulation("cuda"):
        total = torch.zeros(2)
        with pytest.raises(RuntimeError, match="found at least two devices, cuda:0 and cpu!"):
            total.add_(torch.ones(2, device="cuda"))
        assert total.tolist() == [0, 0]


def test_side_effects_and_draws_happen_once(mismatches):
    def run(device):
        torch.manual_seed(0)
        mean, variance = torch.zeros(2), torch.ones(2)
        F.batch_norm(torch.rand(3, 2, device=device), mean, variance, training=True)
        drawn = torch.normal(torch.zeros(2, device=device), torch.ones(2))
        return mean.tolist(), drawn.tolist(), torch.rand(1).item()

    assert run("cuda") == run("cpu")
    assert len(mismatches) == 2


def test_an_accepted_mix_has_the_gradients_of_a_cpu_run(mismatches):
    def gradients(device):
        torch.manual_seed(0)
        weight, scale = (
            torch.rand(3, 3, device=device, requires_grad=True),
            torch.rand((), requires_grad=True),
        )
        (weight[torch.tensor([2, 0, 2])] ** scale).prod().backward()
        assert (weight.grad.device.type, scale.grad.device.type) == (device, "cpu")
        return weight.grad.tolist(), scale.grad.item()

    assert gradients("cuda") == gradients("cpu")
    assert not mismatches


def test_each_result_of_a_batch_is_where_its_operands_are(mismatches):
    tensors = [torch.ones(2), torch.ones(2, device="cuda:1"), torch.ones(2, device="cuda:0")]
    assert [str(total.device) for total in torch._foreach_add(tensors, tensors)] == [
        "cpu",
        "cuda:1",
        "cuda:0",
    ]
    assert not mismatches


def test_inference_mode_changes_no_verdict(mismatches):
    with torch.inference_mode():
        names = operands()
        F.binary_cross_entropy_with_logits(names["d"], names["d"], pos_weight=names["c0"])
        assert not mismatches
        F.linear(names["d"], names["c"])
    assert "wrapper_CUDA_mm" in str(mismatches[0].error)


def test_another_librarys_operator_may_take_cpu_arguments(mismatches):
    @torch.library.custom_op("torchstray_tests::shift", mutates_args=())
    def shift(values: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        return values + offsets.to(values.device)

    assert shift(torch.ones(2, device="cuda"), torch.ones(2)).is_cuda
    assert not mismatches


def test_an_unrelated_error_is_left_as_it_is(mismatches):
    with pytest.raises(IndexError, match="out of bounds"):
        torch.ones(2, device="cuda")[torch.tensor([5])]
    assert not mismatches


@pytest.mark.parametrize("kind", ["cuda", "xla"])
def test_keeps_no_tensor_alive(kind):
    with Simulation(kind, continue_on_mismatch=True):
        gc.disable()
        try:
            stray, target = torch.ones(2, requires_grad=True) * 2, torch.ones(2, device=kind)
            target.mul_(stray)
            watched = weakref.ref(target)
            del target
            assert watched() is None
        finally:
            gc.enable()
