import copy
import gc
import io
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchstray
from torchstray.devices import machine as machines
from torchstray.devices.cards import CARDS
from torchstray.devices.cuda.memory.tracking import running_tracker
from torchstray.devices.simulation import Simulation

KIB, MIB = 2**10, 2**20
CUBLAS = 8_519_680


@pytest.fixture
def gpu():
    gc.freeze()  # Tensors that other tests have left alive are then not found, and not counted.
    with Simulation("cuda", gpus=2) as simulation:
        yield simulation
    gc.unfreeze()


def kibibytes(count, device="cuda"):
    return torch.ones(count * KIB // 4, device=device)


def test_nothing_is_paid_until_the_program_asks(gpu):
    kibibytes(1).sum().item()
    torch.cuda.empty_cache()
    assert running_tracker(machines.running) is None


def test_the_first_answer_includes_older_tensors_and_their_gradients(gpu):
    before = kibibytes(4).requires_grad_()
    before.sum().backward()
    assert torch.cuda.memory_allocated() == 2 * 4 * KIB
    assert "first question" in gpu.caveats[0]


@pytest.mark.skipif(torch.__version__ < "2.13", reason="The garbage collector cannot see its storage.")
def test_the_first_answer_includes_what_only_a_graph_holds(gpu):
    loss = kibibytes(4).requires_grad_().exp().sum()
    assert torch.cuda.memory_allocated() == 2 * 4 * KIB + 512
    del loss
    assert torch.cuda.memory_allocated() == 0


def test_bytes_are_rounded_shared_by_views_and_kept_apart_by_device(gpu):
    assert torch.cuda.memory_allocated() == 0
    first, second = torch.ones(3).cuda(), kibibytes(2, "cuda:1")
    others = first[1:], second.view(2, -1), second.cpu(), first.double(), kibibytes(8, "cpu")
    assert [torch.cuda.memory_allocated(index) for index in (0, 1)] == [2 * 512, 2 * KIB]
    assert torch.cuda.max_memory_allocated(1) == 2 * KIB
    free, total = torch.cuda.mem_get_info(1)
    assert torch.cuda.memory_reserved(1) == 2 * MIB
    assert total - free == 2 * MIB + machines.running.card.context_memory
    del first, others
    assert torch.cuda.memory_allocated(0) == 0
    assert not gpu.caveats


def test_peaks_last_until_they_are_reset(gpu):
    torch.cuda.reset_peak_memory_stats()
    kept = kibibytes(1)
    kibibytes(8)
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (KIB, 9 * KIB)
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.max_memory_allocated() == kept.nbytes


def test_a_training_step_leaves_gradients_and_the_optimizers_state(gpu):
    torch.cuda.reset_peak_memory_stats()
    model = nn.Linear(16, 16, bias=False).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(16, device="cuda")).sum().backward()
    assert torch.cuda.memory_allocated() == 2 * KIB + 2 * CUBLAS
    optimizer.step()
    optimizer.zero_grad()
    assert torch.cuda.memory_allocated() == 3 * KIB + 2 * CUBLAS


def kept_by(call):
    """The KiB that stay allocated while the result is held."""
    before = torch.cuda.memory_allocated()
    result = call()
    kept = torch.cuda.memory_allocated() - before
    del result
    assert torch.cuda.memory_allocated() == before
    return kept / KIB


def peak_of(call):
    """The most KiB that it adds."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / KIB


def test_fused_operators_keep_what_cudas_kernels_keep(gpu):
    x = torch.ones(2, 4, 64, 32, device="cuda", requires_grad=True)  # 64 KiB
    assert kept_by(lambda: F.dropout(x)) == 64 + 16
    assert kept_by(lambda: F.rms_norm(x, [32])) == 64 + 2
    assert kept_by(lambda: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1)) == 64 + 2
    assert kept_by(lambda: checkpoint(F.dropout, x, use_reentrant=False)) == 64
    with torch.no_grad():
        assert kept_by(lambda: F.dropout(x)) == 64


def test_the_cpus_own_mask_is_not_counted_in_the_backward_of_dropout(gpu):
    x = kibibytes(64).requires_grad_()
    # The mask, the gradient, and the loss with its seed.
    assert peak_of(lambda: F.dropout(x).sum().backward()) == 16 + 64 + 1


def test_a_softmax_that_widens_float16_makes_no_copy(gpu):
    x = kibibytes(64).half()
    assert peak_of(lambda: x.softmax(0, torch.float32)) == 64


def test_a_cell_keeps_both_sets_of_gates_and_a_workspace(gpu):
    cell, x = nn.GRUCell(32, 32).cuda(), kibibytes(4).view(-1, 32)
    assert kept_by(lambda: cell(x, x)) == 4 * (3 + 3 + 5 + 1)


def test_attention_holds_every_score_where_cuda_has_only_its_math_kernel(gpu):
    x = torch.ones(2, 4, 64, 32, device="cuda", dtype=torch.float64, requires_grad=True)
    assert kept_by(lambda: F.scaled_dot_product_attention(x, x, x)) >= 128 + 2 * 4 * 64 * 64 * 8 / KIB


def test_the_math_kernel_keeps_copies_and_lets_its_operands_go(gpu):
    x = torch.ones(2, 4, 64, 32, device="cuda", dtype=torch.float64, requires_grad=True)
    attend = F.scaled_dot_product_attention
    assert kept_by(lambda: attend(x + 1, x + 1, x + 1)) == kept_by(lambda: attend(x, x, x))


def test_loaded_and_copied_tensors_count_and_downloads_do_not(gpu):
    x, file = kibibytes(8), io.BytesIO()
    torch.save(x, file)
    assert kept_by(lambda: torch.load(io.BytesIO(file.getvalue()))) == 8
    assert kept_by(lambda: copy.deepcopy(x)) == 8
    assert kept_by(lambda: x.to("cpu", torch.float64)) == 0


def test_the_gradient_of_a_cpu_leaf_is_not_on_the_gpu(gpu):
    leaf = kibibytes(8, "cpu").requires_grad_()
    assert kept_by(lambda: leaf.cuda().square().sum().backward()) == 0


def test_autocast_keeps_one_copy_of_a_weight_until_it_ends(gpu):
    layer, x = nn.Linear(64, 64, bias=False).cuda(), torch.ones(1, 64, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    layer(x)
    before = torch.cuda.memory_allocated()
    with torch.no_grad(), torch.autocast("cuda"):
        layer(layer(x))
        assert torch.cuda.memory_allocated() - before == 8 * KIB
    assert torch.cuda.memory_allocated() == before


@pytest.mark.parametrize(("options", "copies"), [({}, 1), ({"fused": True}, 0), ({"foreach": False}, 3 / 8)])
def test_adam_makes_a_copy_of_all_weights_unless_it_is_told_otherwise(gpu, options, copies):
    weights = [kibibytes(4).requires_grad_() for _ in range(8)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    optimizer = torch.optim.Adam(weights, **options)
    optimizer.step()
    torch.cuda.reset_peak_memory_stats()
    optimizer.step()
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() == copies * 32 * KIB


def test_tracking_changes_no_value():
    def train():
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).to(device)
        optimizer = torch.optim.NAdam(layer.parameters())
        for _ in range(2):
            F.rms_norm(layer(torch.ones(2, 5, 16).cumsum(2).to(device)), [16]).sin().sum().backward()
            optimizer.step()
        return [weight.tolist() for weight in layer.parameters()]

    device = "cpu"
    expected = train()
    device = "cuda"
    with torchstray.simulate(gpu_model="T4"):
        assert train() == expected


def test_the_memory_fraction_is_a_limit(gpu):
    torch.cuda.set_per_process_memory_fraction(30 * MIB / torch.cuda.mem_get_info()[1])
    kept = torch.empty(5 * MIB, device="cuda")
    with pytest.raises(torch.OutOfMemoryError, match=r"CUDA out of memory\. Tried to allocate 20\.00 MiB"):
        kept.clone()
    del kept
    assert torch.cuda.memory_stats()["num_ooms"] == 1
    assert torch.cuda.memory_reserved() == 20 * MIB
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0


def test_simulate_takes_a_card(monkeypatch):
    monkeypatch.setitem(CARDS, "RTX-3060", replace(CARDS["RTX-3060"], total_memory=200 * MIB))
    with torchstray.simulate(gpu_model="rtx 3060"):
        assert torch.cuda.get_device_name() == "NVIDIA GeForce RTX 3060"
        with pytest.raises(torch.OutOfMemoryError, match=r"total capacity of 200\.00 MiB"):
            torch.empty(16 * MIB, device="cuda")
    with pytest.raises(ValueError, match="Choose from: K80, T4"):
        torchstray.simulate(gpu_model="T5")
