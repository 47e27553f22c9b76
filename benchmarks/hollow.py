"""An AdamW step of a 6.7B Llama on 2,048 tokens, with hollow tensors and under torch's FakeTensorMode.

Both run in this process, on one thread. Each figure is the median CPU time of three steps after a first one.
"""

import resource
import statistics
import sys
import time

import torch
from torch._subclasses import FakeTensorMode
from transformers import LlamaConfig, LlamaForCausalLM

import torchstray
from torchstray.devices.hollow import hollow_tensors

MOST_RATIO = 0.5
MOST_GIB = 1.5


def step_seconds(device: str) -> float:
    with torch.device(device):
        model = LlamaForCausalLM(LlamaConfig())
        tokens = torch.randint(32_000, (1, 2048))
    optimizer = torch.optim.AdamW(model.parameters())
    seconds = []
    for _ in range(4):
        start = time.process_time()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.process_time() - start)
    return statistics.median(seconds[1:])


def main() -> int:
    torch.set_num_threads(1)
    with torchstray.simulate(), hollow_tensors():
        hollow = step_seconds("cuda")
    gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20)
    with FakeTensorMode():
        fake = step_seconds("cpu")
    print(f"hollow {hollow:.2f} s, FakeTensorMode {fake:.2f} s: {hollow / fake:.2f}x (at most {MOST_RATIO}x)")
    print(f"resident {gib:.2f} GiB (at most {MOST_GIB})")
    return int(hollow / fake > MOST_RATIO or gib > MOST_GIB)


if __name__ == "__main__":
    sys.exit(main())
