"""Holds the estimates against figures from real cards: `python -m conformance.memory.published`."""

import sys
from contextlib import contextmanager
from pathlib import Path

import torch
import torch._dynamo
from torch import optim
from torchvision import models

from conformance.memory.record import in_a_child
from torchstray.devices.cards import CARDS
from torchstray.devices.hollow import hollow_tensors
from torchstray.devices.simulation import Simulation
from torchstray.report.memory import RESERVED_ERROR
from torchstray.running import Program, RunOptions, run_program

GIB = 2**30
TOKENS_A_STEP = 8 * 1024
MOST_SLOWER, CONVOLUTION_ERROR = 1.5, 0.15

# Sebastian Raschka, LLMs-from-scratch, ch05/10_llm-training-speed: an A100's reserved GiB and tokens/s.
GPT2 = {
    "": (26.2617, 12_525),
    "fused": (26.2422, 28_399),
    "fused bf16": (13.7871, 45_486),
    "fused bf16 native": (11.5645, 55_256),
    "fused bf16 native flash": (5.9004, 91_901),
}
# Stone-ResearchLife/xMem at d61e076, plot/data/001-Anova/CNN/001: the bytes that NVML saw on an RTX 3060.
CONVOLUTIONAL = [
    ("convnext_tiny", 1000, optim.SGD, 200, 3_319_791_616),
    ("convnext_tiny", 1000, optim.AdamW, 400, 6_696_206_336),
    ("convnext_base", 1000, optim.AdamW, 300, 10_521_411_584),
    ("mnasnet1_0", 10, optim.AdamW, 200, 2_246_049_792),
    ("mnasnet1_0", 10, optim.SGD, 700, 5_928_648_704),
    ("mobilenet_v3_large", 10, optim.SGD, 200, 1_797_259_264),
    ("mobilenet_v3_large", 10, optim.Adam, 500, 4_580_179_968),
]


def main() -> int:
    is_right = True
    for options, (reserved, speed) in GPT2.items():
        peak, seconds = in_a_child(_profile_gpt2, options)
        error, ratio = peak / GIB / reserved - 1, TOKENS_A_STEP / seconds / speed
        print(f"GPT-2 {options:24} reserved {error:+6.1%}, {ratio * speed:7,.0f} tokens/s: {ratio:.2f}x")
        is_right &= abs(error) <= RESERVED_ERROR and 1 / MOST_SLOWER <= ratio <= MOST_SLOWER
    for *job, real in CONVOLUTIONAL:
        error = in_a_child(_need_of, *job) / real - 1
        print(f"{job[0]:20} {job[2].__name__:6} batch {job[3]}: {real / GIB:5.2f} GiB real, {error:+6.1%}")
        is_right &= abs(error) <= CONVOLUTION_ERROR
    return int(not is_right)


def _profile_gpt2(options):
    program = Program(str(Path(__file__).with_name("gpt2_variants.py")), tuple(options.split()))
    report = run_program(program, RunOptions(profile=True, extras=(_hollow,))).report
    return report.memory[0].peak_reserved, report.profile.seconds


@contextmanager
def _hollow():
    with hollow_tensors():
        yield ()


def _need_of(name, classes, optimizer, batch):
    card = CARDS["RTX-3060"]
    with Simulation(card=card), hollow_tensors():
        torch.cuda.reset_peak_memory_stats()
        model = models.get_model(name, num_classes=classes).cuda()
        update = optimizer(model.parameters())
        for _ in range(4):
            images, labels = torch.zeros(batch, 3, 86, 86).cuda(), torch.zeros(batch).long().cuda()
            loss = torch.nn.functional.cross_entropy(model(images), labels)
            update.zero_grad()
            loss.backward()
            update.step()
        return torch.cuda.max_memory_reserved() + card.context_memory


if __name__ == "__main__":
    sys.exit(main())
