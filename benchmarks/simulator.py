"""What the simulated device costs, as ratios to the same work on the plain CPU.

The ways of running take turns, round after round, on one thread. Each figure is the median over the rounds of
the ratio of CPU times within a round. Memory and start-up are measured in fresh processes.
"""

import argparse
import resource
import runpy
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import BaseTorchFunctionMode

Step = Callable[[], object]


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(
            *convolution(inputs, outputs, 3, stride), nn.ReLU(), *convolution(outputs, outputs, 3, 1)
        )
        self.shortcut = nn.Identity() if stride == 1 else convolution(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.shortcut(x))


def convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


def resnet18() -> nn.Module:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = [convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)]
    return nn.Sequential(*stem, *map(Block, widths, widths[1:]), *head)


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def transformer() -> nn.Module:
    layers = [nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(4)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 128, 10))


def addition(device: str) -> Step:
    x = torch.ones(8, device=device)
    return lambda: x + x


def training(build: Callable[[], nn.Module], shape: tuple[int, ...], device: str) -> Step:
    torch.manual_seed(0)
    model = build() if device == "cpu" else build().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    batch, labels = torch.randn(shape, device=device), torch.randint(10, shape[:1], device=device)

    def step() -> None:
        optimizer.zero_grad()
        F.cross_entropy(model(batch), labels).backward()
        optimizer.step()

    return step


@dataclass(frozen=True)
class Workload:
    prepare: Callable[[str], Step]
    repeats: int


WORKLOADS = {
    "x + x": Workload(addition, 2000),
    "MLP step": Workload(partial(training, mlp, (32, 32)), 50),
    "Transformer step": Workload(partial(training, transformer, (8, 64, 128)), 2),
    "ResNet-18 step": Workload(partial(training, resnet18, (8, 3, 64, 64)), 1),
}


@dataclass(frozen=True)
class Way:
    device: str
    context: Callable[[], AbstractContextManager[object]] = nullcontext
    workloads: dict[str, Workload] = field(default_factory=WORKLOADS.copy)


def simulated() -> Way:
    import torchstray

    return Way("cuda", torchstray.simulate)


def watched() -> Way:
    """As under `torchstray run`. One diagnosis lasts through all rounds, as it would through a run."""
    from torchstray.compat.rewriting import rewriting
    from torchstray.devices.simulation import Simulation
    from torchstray.diagnose.diagnosis import FullDiagnosis
    from torchstray.running.coverage import CoveragePass

    # This file again, with the probes that note which code runs.
    with TemporaryDirectory() as folder, rewriting(CoveragePass(Path(folder), [str(Path(__file__).parent)])):
        probed = runpy.run_path(__file__)
    diagnosis = FullDiagnosis()

    @contextmanager
    def context() -> Iterator[None]:
        with Simulation(observers=diagnosis.observers, continue_on_mismatch=True), diagnosis.installed():
            yield

    return Way("cuda", context, probed["WORKLOADS"])


def faked() -> Way:
    from torch._subclasses import FakeTensorMode

    mode = FakeTensorMode()
    return Way("cpu", lambda: mode)


PLAIN = "plain CPU"
WAYS: dict[str, Callable[[], Way]] = {
    PLAIN: partial(Way, "cpu"),
    "a mode that does nothing": partial(Way, "cpu", BaseTorchFunctionMode),
    "simulate": simulated,
    "run (with its watches)": watched,
    "meta (no values)": partial(Way, "meta"),
    "FakeTensorMode (no values)": faked,
}


def cpu_seconds(step: Step, repeats: int) -> float:
    start = time.process_time()
    for _ in range(repeats):
        step()
    return time.process_time() - start


def time_ratios(title: str, rounds: int) -> dict[str, float]:
    workload = WORKLOADS[title]
    ways = {name: make() for name, make in WAYS.items()}
    steps = {}
    for name, way in ways.items():
        with way.context():
            steps[name] = way.workloads[title].prepare(way.device)
            cpu_seconds(steps[name], 3)
    ratios: dict[str, list[float]] = {name: [] for name in ways}
    for number in range(rounds):
        seconds = {}
        for name in list(ways)[:: 1 if number % 2 else -1]:
            with ways[name].context():
                # Entering a simulation changes classes, and Python then has to specialise its code again.
                cpu_seconds(steps[name], max(1, workload.repeats // 5))
                seconds[name] = cpu_seconds(steps[name], workload.repeats)
        for name in ways:
            ratios[name].append(seconds[name] / seconds[PLAIN])
    return {name: statistics.median(values) for name, values in ratios.items()}


def peak_memory_after(way: str, workload: str, steps: int) -> None:
    """Print the peak after a tenth of the steps, and after all."""
    chosen = WAYS[way]()
    with chosen.context():
        step = WORKLOADS[workload].prepare(chosen.device)
        for repeats in (steps // 10, steps - steps // 10):
            cpu_seconds(step, repeats)
            print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def in_fresh_process(*arguments: str) -> list[float]:
    output = subprocess.run([sys.executable, *arguments], check=True, capture_output=True, text=True).stdout
    return list(map(float, output.split()))


START_UP = """
import time, torch
start = time.process_time()
import torchstray
with torchstray.simulate():
    torch.ones(1).cuda()
    print(time.process_time() - start)
"""


def report_times(rounds: int) -> None:
    columns = {name: time_ratios(name, rounds) for name in WORKLOADS}
    print(f"{'Time against plain CPU':28}", *(f"{name:>17}" for name in columns))
    for way in list(WAYS)[1:]:
        print(f"{way:28}", *(f"{column[way]:16.2f}x" for column in columns.values()), flush=True)


def report_footprint() -> None:
    way = "run (with its watches)"
    for workload, steps in (("ResNet-18 step", "10"), ("MLP step", "10000")):
        _, plain = in_fresh_process(__file__, "--memory", PLAIN, workload, steps)
        early, late = in_fresh_process(__file__, "--memory", way, workload, steps)
        print(
            f"Peak memory of run, {steps} x {workload}: {late / plain:.3f}x that of plain CPU, "
            f"and {late / early:.3f}x its own after a tenth of the steps"
        )
    seconds = statistics.median(in_fresh_process("-c", START_UP)[0] for _ in range(3))
    print(f"Start-up beyond `import torch`: {seconds:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--memory", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.memory:
        way, workload, steps = options.memory
        peak_memory_after(way, workload, int(steps))
        return
    print(f"torch {torch.__version__}")
    report_footprint()  # First, since a child's peak memory starts from its parent's.
    report_times(options.rounds)


if __name__ == "__main__":
    main()
