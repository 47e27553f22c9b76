"""Whether to start a job as `torchrun` would."""

import os
import re
from contextlib import suppress
from pathlib import Path

from torchstray.dry_run.job import Job
from torchstray.rank_variables import rank_variables

_LAUNCHERS = ("torch.distributed.", "accelerate.")
_ONE_PROCESS = re.compile(rb"device_map\W+(auto|balanced|sequential)|\bDataParallel\(|notebook_launcher\(")
_MANY_PROCESSES = re.compile(rb"init_process_group|LOCAL_RANK")


def as_rank(job: Job) -> dict[str, str]:
    """The variables of rank 0, for a job on several GPUs that nobody else has given any."""
    if job.gpus == 1 or job.device != "cuda" or not {"RANK", "LOCAL_RANK"}.isdisjoint(os.environ):
        return {}
    if job.target.startswith(_LAUNCHERS) if job.is_module else _drives_all_gpus(Path(job.target)):
        return {}
    return rank_variables(job.gpus)


def _drives_all_gpus(script: Path) -> bool:
    """Libraries such as `Trainer` would take the variables to mean that there are other processes."""
    with suppress(OSError):
        source = script.read_bytes()
        return bool(_ONE_PROCESS.search(source)) and not _MANY_PROCESSES.search(source)
    return False
