import sys
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

import torchstray
from torchstray.devices.hollow import hollow_tensors
from torchstray.devices.one_rank import Role, one_rank
from torchstray.rank_variables import rank_variables
from torchstray.state.values import has_real_values, hollow_of

RANKS, WIDTH = 8, 16_384
WEIGHT = 4 * WIDTH**2


@pytest.fixture
def alone():
    with torchstray.simulate(gpus=RANKS, gpu_model="H100"), hollow_tensors(), one_rank(Role()):
        yield


@pytest.fixture
def group(alone, monkeypatch):
    for variable in rank_variables(RANKS).items():
        monkeypatch.setenv(*variable)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # Torch puts the rank in front of it.
    dist.init_process_group("nccl")
    yield
    dist.destroy_process_group()


def layers(count):
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False, device="cuda") for _ in range(count)))


def step(model):
    model(torch.ones(1, WIDTH, device="cuda")).sum().backward()


def test_every_rank_is_taken_to_hold_the_same(group):
    assert (dist.get_backend(), dist.get_rank(), dist.get_world_size()) == ("nccl", 0, RANKS)
    total, most = torch.tensor([3], device="cuda"), torch.tensor([3], device="cuda")
    dist.all_reduce(total)
    dist.all_reduce(most, dist.ReduceOp.MAX, async_op=True).wait()
    parts = [torch.zeros_like(most) for _ in range(RANKS)]
    dist.all_gather(parts, most)
    dist.reduce_scatter(share := torch.zeros_like(most), parts)
    dist.all_to_all_single(exchanged := torch.empty(RANKS, device="cuda"), torch.arange(RANKS).cuda() + 1.0)
    assert (total.item(), torch.cat(parts).tolist(), share.item()) == (3 * RANKS, [3] * RANKS, 3 * RANKS)
    assert exchanged.tolist() == [1] * RANKS
    assert not has_real_values(total)


def test_large_objects_arrive_whole(group):
    dist.all_gather_object(gathered := [None] * RANKS, predictions := list(range(50_000)))
    assert gathered == [predictions] * RANKS


def test_a_cpu_tensor_is_still_refused(group):
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(1))


def test_ddp_keeps_a_bucket_for_each_gradient(group):
    model = nn.parallel.DistributedDataParallel(layers(2))
    for _ in range(2):
        model.zero_grad()
        step(model)
        assert torch.cuda.memory_allocated() == pytest.approx(3 * 2 * WEIGHT, rel=0.02)
    assert all(hollow_of(weight.grad) for weight in model.parameters())


@pytest.mark.slow
def test_fsdp2_keeps_its_shard_and_loads_what_it_saved(group, tmp_path):
    from torch.distributed import checkpoint
    from torch.distributed.fsdp import fully_shard

    model = layers(8)
    for module in (*model, model):
        fully_shard(module)
    step(model)
    assert torch.cuda.memory_allocated() == pytest.approx(2 * 8 * WEIGHT / RANKS, rel=0.05)
    assert hollow_of(model[0].weight.full_tensor())
    with warnings.catch_warnings(action="ignore"):
        checkpoint.save(model.state_dict(), checkpoint_id=tmp_path)
        checkpoint.load(model.state_dict(), checkpoint_id=tmp_path)


def test_spawn_starts_one_process(alone):
    context = torch.multiprocessing.start_processes(int, nprocs=RANKS, join=False, start_method="fork")
    assert len(context.pids()) == 1
    assert context.join()


def test_torchrun_starts_one_process_and_waits_for_no_node(alone, capfd):
    from torch.distributed import run

    command = ["--no-python", "sh", "-c", "echo $RANK of $WORLD_SIZE; exit 3"]
    with pytest.raises(SystemExit, match="3"):
        run.main(["--nnodes=4", f"--nproc-per-node={RANKS}", *command])
    assert capfd.readouterr().out == f"0 of {4 * RANKS}\n"
