"""Trains with DDP in two ranks, and saves rank 0's weights. Arguments: how ranks start, then any faults."""

import os
import signal
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader, DistributedSampler

START, *FAULTS = sys.argv[1:]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))
        self.scale = torch.ones(2) if "stray" in FAULTS else nn.Buffer(torch.ones(2))  # the stray

    def forward(self, x):
        return self.layers(x) * self.scale


def train(model, optimizer, device):
    rows = torch.randn(32, 4)
    for batch in DataLoader(rows, batch_size=4, sampler=DistributedSampler(rows)):
        optimizer.zero_grad()
        loss = model(batch.to(device)).square().mean()
        loss.backward()
        optimizer.step()
    return loss.item()


def train_sharded(device):
    second, first = Net(), FullyShardedDataParallel(Net(), device_id=device, use_orig_params=True)
    with torch.device("meta"):
        second.layers = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    for layer in second.layers:
        fully_shard(layer).to_empty(device=device).reset_parameters()
    for model in (first, fully_shard(second)):
        train(model, torch.optim.AdamW(model.parameters()), device)
    plain = nn.parallel.DistributedDataParallel(Net().to(device))
    train(plain, ZeroRedundancyOptimizer(plain.parameters(), torch.optim.Adam), device)


def work(rank):
    Path(f"{rank}.pid").write_text(str(os.getpid()))
    has_gpus = torch.cuda.is_available()
    address = None if START == "torchrun" else Path("rendezvous").absolute().as_uri()
    dist.init_process_group("nccl" if has_gpus else "gloo", address, timedelta(seconds=100), 2, rank)
    if has_gpus and "shared-gpu" not in FAULTS:
        torch.cuda.set_device(rank)
    device = torch.device("cuda", torch.cuda.current_device()) if has_gpus else torch.device("cpu")
    torch.manual_seed(rank)
    model = Net().to(device)  # the move
    if "death" in FAULTS:
        dist.barrier()
        time.sleep(100 * rank)
        raise ValueError("rank 0 dies")
    wrapped = nn.parallel.DistributedDataParallel(model, device_ids=[device] if has_gpus else None)
    loss = train(wrapped, torch.optim.AdamW(model.parameters(), lr=0.1), device)
    if "killed" in FAULTS:
        os.kill(os.getpid(), signal.SIGKILL)
    if "host-metric" in FAULTS:
        metric = torch.tensor(loss, device="cpu" if rank else device)  # the metric
        dist.all_reduce(metric)
    if "first-gpu" in FAULTS:
        offset = torch.ones(2, device="cuda:0")  # the offset
        print((offset + torch.ones(2, device=device)).device)
    if "sharded" in FAULTS:
        train_sharded(device)
    if rank == 0:
        torch.save(model.cpu().state_dict(), "weights.pt")
    if not has_gpus:
        del wrapped  # Plain torch can deadlock when a gloo group is freed along with its model.
    dist.destroy_process_group()


if __name__ == "__main__":
    if "RANK" in os.environ:
        work(int(os.environ["RANK"]))
    elif START == "again":
        subprocess.Popen([sys.executable, *sys.argv], env=os.environ | {"RANK": "1"})
        work(0)
    else:
        mp.start_processes(work, nprocs=2, start_method=START)
        print("saved", len(torch.load("weights.pt")), "tensors")
