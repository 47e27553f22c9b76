"""Starts children in each way inside `simulate`, and prints as JSON what they saw."""

import json
import multiprocessing
import subprocess
import sys

import torch
from torch.utils.data import DataLoader, Dataset

import torchstray

GPUS_AT_IMPORT = torch.cuda.device_count()
ANOTHER_MACHINE = """
import torchstray
with torchstray.simulate(gpus=2):
    import torch
    inherited = torch.cuda.device_count()
print(inherited, torch.cuda.device_count(), end=" ")
with torchstray.simulate(gpus=3):
    print(torch.cuda.device_count())
"""
NO_TORCH = """
import sitecustomize, sys
print(sitecustomize.OWNER, [name for name in sys.modules if name.startswith("torch")])
"""


class OnDevice(Dataset):
    def __init__(self):
        self.rows = torch.ones(2, 3, device="cuda:1")

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.rows[index] * GPUS_AT_IMPORT


def double(layer):
    with torch.no_grad():
        layer.weight *= torch.full((1,), 2.0, device="cuda:1")


def python(code):
    return subprocess.check_output([sys.executable, "-c", code], text=True, timeout=100).strip()


if __name__ == "__main__":
    seen = {}
    with torchstray.simulate("cuda", gpus=2):
        (batch,) = DataLoader(OnDevice(), batch_size=2, num_workers=1, multiprocessing_context="spawn")
        seen["batch"] = [str(batch.device), batch.sum().item()]
        layer = torch.nn.Linear(1, 1, device="cuda:1")
        torch.nn.init.ones_(layer.weight)
        child = multiprocessing.get_context("forkserver").Process(target=double, args=(layer,))
        child.start()
        child.join()
        seen["weight"] = layer.weight.item()
        seen["no_torch"], seen["another_machine"] = python(NO_TORCH), python(ANOTHER_MACHINE)
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        seen["variables_afterwards"] = pool.apply(
            eval, ("[n for n in __import__('os').environ if '_TORCHSTRAY' in n]",)
        )
    print(json.dumps(seen))
