"""The process that runs probes, on the real accelerator or on a simulated one. A probe may crash it.

It reads a `Task` from the file that is its argument, and adds one line of JSON to a file for each answer.
"""

import gc
import json
import os
import pickle
import sys
import warnings
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import torch

from torchstray.compat.driver import release_workspaces
from torchstray.devices.hollow import hollow_tensors
from torchstray.selfcheck.accelerator import Accelerator, start
from torchstray.selfcheck.outcomes import Suite, is_ok, unclear
from torchstray.selfcheck.probes import Probe, probes_for

_BROKEN_CUDNN = "CUDNN_STATUS_NOT_INITIALIZED"


@dataclass(frozen=True)
class DeviceQuery:
    """Answers with the real accelerator, or with null."""

    kind: str | None

    def answers(self) -> Iterator[object]:
        accelerator = start(self.kind)
        yield accelerator and asdict(accelerator)


@dataclass(frozen=True)
class Probing:
    """Answers with null when it is ready, and then with the outcome of each probe in turn."""

    accelerator: Accelerator
    is_real: bool
    probes: list[tuple[Suite, str]]

    def answers(self) -> Iterator[object]:
        if self.is_real:
            start(self.accelerator.kind)
        suites = {suite: probes_for(self.accelerator, suite) for suite in dict(self.probes)}
        yield None
        for suite, keys in groupby(self.probes, itemgetter(0)):
            probes = (suites[suite][name] for _, name in keys)
            yield from (
                map(partial(self._really, suite), probes) if self.is_real else self._simulated(suite, probes)
            )

    def _really(self, suite: Suite, probe: Probe) -> str:
        if suite is Suite.MEMORY:
            gc.collect()
            release_workspaces()
            torch.cuda.empty_cache()
        outcome = probe()
        if self.accelerator.kind == "cuda":
            # A fault in a kernel spoils every later call, so this is left to end the process.
            for index in range(self.accelerator.count):
                torch.cuda.synchronize(index)
        return unclear("cuDNN cannot start") if not is_ok(outcome) and _BROKEN_CUDNN in outcome else outcome

    def _simulated(self, suite: Suite, probes: Iterator[Probe]) -> Iterator[str]:
        if suite is not Suite.MEMORY:
            with self.accelerator.simulation():
                yield from (probe() for probe in probes)
            return
        for probe in probes:
            with self.accelerator.simulation(), hollow_tensors():  # Each gets a fresh allocator.
                yield probe()


Task = DeviceQuery | Probing


def main(task_file: str, answer_file: str) -> None:
    task: Task = pickle.loads(Path(task_file).read_bytes())
    warnings.simplefilter("ignore")
    with Path(answer_file).open("a", encoding="utf-8") as file:
        for answer in task.answers():
            print(json.dumps(answer), file=file, flush=True)
    sys.stderr.flush()
    os._exit(0)  # A runtime can take long to shut down.
