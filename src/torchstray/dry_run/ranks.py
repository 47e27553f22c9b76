"""A job of several ranks: whether to start it as `torchrun` would, and what the report says of them."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from torchstray.device_names import TORCHRUN_DEVICES
from torchstray.dry_run.job import Job
from torchstray.dry_run.journal import Reached
from torchstray.rank_variables import rank_variables
from torchstray.report.report import Report

_LAUNCHERS = ("torch.distributed.", "accelerate.")
_ONE_PROCESS = re.compile(rb"device_map\W+(auto|balanced|sequential)|\bDataParallel\(|notebook_launcher\(")
_MANY_PROCESSES = re.compile(rb"init_process_group|LOCAL_RANK")


def as_rank(job: Job, rank: int) -> dict[str, str]:
    """The variables of a rank, for a job on several GPUs that nobody else has given any."""
    if (
        job.gpus == 1
        or job.device not in TORCHRUN_DEVICES
        or not {"RANK", "LOCAL_RANK"}.isdisjoint(os.environ)
    ):
        return {}
    if job.target.startswith(_LAUNCHERS) if job.is_module else _drives_all_gpus(Path(job.target)):
        return {}
    return rank_variables(job.gpus, rank=rank)


def with_other_rank(first: Report, other: Report | None, reached: Collection[Reached]) -> Report:
    """Add the errors of rank 1, if it was played. If it failed for another reason, that may be our doing."""
    ran = "Only rank 0 ran"
    if other is not None:
        how_far = "up to its first step" if Reached.TRAINING in reached else "until it ended, before any step"
        ran = f"Rank 0 ran, and then rank 1 {how_far}"
    caveat = f"{ran}. The other ranks were taken to hold the same values: `torchstray run` starts them all."
    known = {(each.file, each.line) for each in first.errors}
    errors = [each for each in (other.errors if other else ()) if (each.file, each.line) not in known]
    return replace(first, findings=(*first.findings, *errors), caveats=(*first.caveats, caveat))


def _drives_all_gpus(script: Path) -> bool:
    """Libraries such as `Trainer` would take the variables to mean that there are other processes."""
    with suppress(OSError):
        source = script.read_bytes()
        return bool(_ONE_PROCESS.search(source)) and not _MANY_PROCESSES.search(source)
    return False
