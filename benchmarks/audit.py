"""`audit` without inputs: its time against `state_dict()`, how that grows, and its peak memory."""

import resource
import time
from functools import partial

import torch
from torch import nn

import torchstray

ROUNDS = 7


class Block(nn.Module):
    """Four modules and one stray."""

    def __init__(self):
        super().__init__()
        self.dense, self.norm, self.activation = nn.Linear(4, 4), nn.LayerNorm(4), nn.ReLU()
        self.table = torch.ones(4)

    def forward(self, x):
        return self.dense(x) * self.table


def best_times(*calls):
    """Interleaved, so that a busy machine slows all alike."""
    times = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, taken in zip(calls, times, strict=True):
            start = time.process_time()
            call()
            taken.append(time.process_time() - start)
    return [min(taken) for taken in times]


def time_of(modules):
    model = nn.Sequential(*(Block() for _ in range(modules // 4)))
    audit, state_dict = best_times(lambda: torchstray.audit(model), model.state_dict)
    ratio = audit / state_dict
    print(f"audit, {modules:,} modules: {audit * 1e3:.0f} ms, {ratio:.1f}x state_dict() (target 20x)")
    return audit


def growth_with_used_strays():
    """Each stray is refused in the call, and so has to be explained."""
    models = [nn.Sequential(*(Block() for _ in range(count))) for count in (30, 300)]
    small, large = best_times(*(partial(torchstray.audit, model, (torch.ones(4),)) for model in models))
    print(f"audit with inputs, ten times the strays: {large / small:.1f}x the time")


def memory():
    model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(64)), Block())
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    torchstray.audit(model)
    growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / before - 1
    print(f"audit, 1 GB model: peak memory grows by {growth:.1%} (target under 5%)")


if __name__ == "__main__":
    memory()
    small, large = time_of(1_000), time_of(10_000)
    print(f"audit, ten times the modules: {large / small:.1f}x the time")
    growth_with_used_strays()
