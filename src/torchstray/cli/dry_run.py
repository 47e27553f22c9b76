"""`torchstray dry-run`."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from torchstray import dry_run as dry_running
from torchstray.cli.cards import card_options, gpus_option, require_simulable
from torchstray.cli.fixing import Fixing, fixing_options
from torchstray.cli.options import Reporting, UnusableInput, reporting_options
from torchstray.device_names import BACKENDS, DEFAULT_DEVICE, DEFAULT_GPU_MODEL
from torchstray.report.choices import SettingError
from torchstray.report.finding import Location
from torchstray.report.settings import place_of_loop

if TYPE_CHECKING:
    from torchstray.running.options import Extra


def _places(_context: click.Context, _option: click.Parameter, texts: Sequence[str]) -> tuple[Location, ...]:
    try:
        return tuple(place_of_loop(text, Path.cwd()) for text in texts)
    except SettingError as error:
        raise click.BadParameter(str(error)) from None


@click.command("dry-run", context_settings={"allow_interspersed_args": False})
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is the name of a module, as with python -m.")
@click.option(
    "--device",
    type=click.Choice(list(BACKENDS)),
    default=DEFAULT_DEVICE,
    show_default=True,
    help="What to simulate.",
)
@gpus_option
@card_options
@click.option(
    "--whole",
    metavar="FILE[:LINE]",
    multiple=True,
    callback=_places,
    help="Do not cut the loop on that line.",
)
@click.option("--strict", is_flag=True, help="Stop at the first mismatch, as a GPU does.")
@click.option("--repair", is_flag=True, help="Repair each model as it is used, and list what was repaired.")
@click.option("--profile", is_flag=True, help="Say what limits a step, and how long the job would take.")
@fixing_options
@reporting_options(stderr=True, near="script")
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def dry_run(
    *,
    is_module: bool,
    device: str,
    gpus: int,
    gpu_model: str | None,
    gpu_memory: int | None,
    whole: tuple[Location, ...],
    strict: bool,
    repair: bool,
    profile: bool,
    fixing: Fixing | None,
    reporting: Reporting,
    script: str,
    args: tuple[str, ...],
) -> None:
    """Go through a whole job at full size, in seconds.

    Heavy arithmetic is skipped and long loops are cut, so that evaluation, saving and resuming are reached.
    No file is changed. The numbers that the job prints mean nothing.

    Options go before SCRIPT; what follows it is the program's own. SCRIPT can be a notebook.
    """
    require_simulable(device, gpus, profile=profile, gpu_model=gpu_model, gpu_memory=gpu_memory)
    job = dry_running.Job(
        script,
        args,
        is_module,
        device=device,
        gpus=gpus,
        strict=strict,
        profile=profile,
        gpu_model=gpu_model or DEFAULT_GPU_MODEL,
        gpu_memory=gpu_memory,
        whole=(*whole, *reporting.settings.whole_loops),
        extras=_repairs() if repair else (),
    )
    try:
        job, fixed = _fixed(job, fixing, reporting) if fixing else (job, "")
        result = dry_running.dry_run(job)
    except dry_running.UnusableJobError as error:
        raise UnusableInput(str(error)) from None
    click.echo(err=True)  # A progress bar may have left its line open.
    report = replace(result.report, summary=result.report.summary + fixed)
    status = reporting.publish(report, has_failed=bool(result.status))
    sys.exit(status or result.status)


def _repairs() -> tuple["Extra", ...]:
    from torchstray.mend.automatic import repairing  # It imports torch, which this process otherwise spares.

    return (repairing,)


def _fixed(job: dry_running.Job, fixing: Fixing, reporting: Reporting) -> tuple[dry_running.Job, str]:
    from torchstray.fixing.jobs import DryRunJob  # It imports torch, which this process otherwise spares.
    from torchstray.running import UnusableProgramError

    try:
        edited, sentence = fixing.apply(DryRunJob(job), reporting)
    except UnusableProgramError as error:
        raise UnusableInput(str(error)) from None
    return edited.job, sentence
