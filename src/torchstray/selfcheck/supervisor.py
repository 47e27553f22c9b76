"""Runs each probe on the real accelerator and on the simulated one, each side in a process of its own."""

import json
import math
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from threading import Event
from typing import Any

from torchstray.selfcheck.accelerator import Accelerator
from torchstray.selfcheck.outcomes import CRASHED, OUT_OF_TIME, ProbeResult, Suite
from torchstray.selfcheck.probes import probes_for
from torchstray.selfcheck.worker import DeviceQuery, Probing, Task

_LONGEST_SILENCE = 60.0
_WORKER = "import sys; from torchstray.selfcheck.worker import main; main(*sys.argv[1:])"
_ALLOCATOR_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
"""The simulator models the allocator's defaults."""

Key = tuple[Suite, str]


class WorkerError(Exception):
    """A process ended before it could run any probe."""


class Supervisor:
    def __init__(self, time_limit: float) -> None:
        """`time_limit` is in seconds, for all that it is asked."""
        self._deadline = time.monotonic() + time_limit
        self._is_cancelled = Event()

    def discover(self, kind: str | None) -> Accelerator | None:
        """In another process, since some devices serve only one at a time."""
        with closing(self._answers(DeviceQuery(kind))) as answers:
            found: Any = next(answers, OUT_OF_TIME)
        if found is OUT_OF_TIME:
            raise WorkerError("the time ran out while torch looked for a device")
        return Accelerator(**found) if found else None

    def compare(
        self,
        accelerator: Accelerator,
        suites: Collection[Suite],
        on_start: Callable[[int], None],
        recorded: Mapping[Key, str] | None = None,
    ) -> list[ProbeResult]:
        """`on_start` gets the number of probes. `recorded` outcomes stand in for the real device's."""
        keys = [
            (suite, name) for suite in Suite if suite in suites for name in probes_for(accelerator, suite)
        ]
        keys = [key for key in keys if recorded is None or key in recorded]
        on_start(len(keys))
        with ThreadPoolExecutor() as pool:
            try:
                simulated = pool.submit(lambda: list(self._outcomes(Probing(accelerator, False, keys))))
                if recorded is None:
                    recorded = dict(zip(keys, self._outcomes(Probing(accelerator, True, keys)), strict=True))
                return [
                    ProbeResult(*key, recorded[key], outcome)
                    for key, outcome in zip(keys, simulated.result(), strict=True)
                ]
            finally:
                self._is_cancelled.set()

    def _outcomes(self, task: Probing) -> Iterator[str]:
        """One for each probe. After a crash, a new process goes on with the next."""
        done, total = 0, len(task.probes)
        while done < total and not self._is_over():
            for outcome in filter(
                None, self._answers(Probing(task.accelerator, task.is_real, task.probes[done:]))
            ):
                done += 1
                yield outcome
            if done < total and not self._is_over():
                done += 1
                yield CRASHED
        yield from [OUT_OF_TIME] * (total - done)

    def _answers(self, task: Task) -> Generator[Any, None, None]:
        """What a worker answers, until it ends, falls silent or runs out of time."""
        environment = {name: value for name, value in os.environ.items() if name not in _ALLOCATOR_SETTINGS}
        with tempfile.TemporaryDirectory(prefix="torchstray-") as folder:
            task_file, answer_file, log = (Path(folder, name) for name in ("task", "answers", "log"))
            task_file.write_bytes(pickle.dumps(task))
            answer_file.touch()
            # With -P, a file in the current folder cannot hide a module.
            command = [sys.executable, "-P", "-c", _WORKER, str(task_file), str(answer_file)]
            with (
                log.open("wb") as output,
                subprocess.Popen(
                    command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
                ) as process,
            ):
                try:
                    yield from map(json.loads, self._lines(answer_file, process))
                finally:
                    process.kill()
            if not answer_file.stat().st_size and not self._is_over():
                last_words = log.read_text(errors="replace").strip().rpartition("\n")[2]
                raise WorkerError(last_words or f"it ended with status {process.returncode}")

    def _lines(self, file: Path, writer: subprocess.Popen[bytes]) -> Iterator[bytes]:
        pending, heard_at = b"", math.inf  # Importing torch can take minutes on a network disk.
        with file.open("rb", buffering=0) as reader:
            while not self._is_over() and time.monotonic() - heard_at < _LONGEST_SILENCE:
                has_ended = writer.poll() is not None
                *lines, pending = (pending + reader.readall()).split(b"\n")
                yield from lines
                if has_ended:
                    return
                heard_at = time.monotonic() if lines else heard_at
                time.sleep(0.05)

    def _is_over(self) -> bool:
        return self._is_cancelled.is_set() or time.monotonic() > self._deadline
