"""The first process of a launch."""

import pickle
from functools import partial
from pathlib import Path

from torchstray.device_names import DEVICES_WITH_CARDS
from torchstray.dry_run.job import Order
from torchstray.dry_run.journal import Ended, Journal, Refused
from torchstray.dry_run.shortcuts import Shortcuts
from torchstray.overlay import is_in_overlay
from torchstray.running import Outcome, Program, RunOptions, UnusableProgramError, run_and_exit


def main(order_file: str) -> None:
    """Run the program, and leave its report in the journal."""
    order: Order = pickle.loads(Path(order_file).read_bytes())
    job, journal = order.job, Journal(order.folder)
    if not is_in_overlay():
        journal.add(Refused("cannot protect your files: this Python did not run our `sitecustomize`."))
        return
    options = RunOptions(
        device=job.device,
        gpus=job.gpus,
        strict=job.strict,
        steps=1 if order.plan.rank else None,
        extras=job.extras,
        gpu_model=job.gpu_model,
        gpu_memory=job.gpu_memory,
        checks_memory=job.device in DEVICES_WITH_CARDS,
        profile=job.profile,
        shortcuts=partial(Shortcuts, order),
    )

    def publish(outcome: Outcome) -> int:
        journal.add(Ended(outcome.report, outcome.status))
        return outcome.status

    try:
        run_and_exit(Program(job.target, job.args, job.is_module), options, publish)
    except UnusableProgramError as error:
        journal.add(Refused(str(error)))
