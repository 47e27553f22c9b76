"""`torchstray run`."""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, NoReturn

import click

from torchstray.cli import Invocation
from torchstray.cli.cards import card_options, gpus_option, require_simulable
from torchstray.cli.fixing import Fixing, fixing_options
from torchstray.cli.options import Reporting, UnusableInput, reporting_options
from torchstray.device_names import (
    BACKENDS,
    DEFAULT_DEVICE,
    DEFAULT_GPU_MODEL,
    NATIVE,
)

if TYPE_CHECKING:
    from torchstray.running import Outcome, Program, RunOptions


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is the name of a module, as with python -m.")
@click.option(
    "--device",
    type=click.Choice([*BACKENDS, NATIVE]),
    default=DEFAULT_DEVICE,
    show_default=True,
    help="What to simulate. native uses the real devices.",
)
@gpus_option
@click.option("--steps", type=click.IntRange(min=1), metavar="N", help="End after N optimizer steps.")
@click.option("--strict", is_flag=True, help="Stop at the first mismatch, as a GPU does.")
@click.option("--repair", is_flag=True, help="Repair each model as it is used, and list what was repaired.")
@click.option(
    "--profile", is_flag=True, help="Count copies, waits and operations, and say what limits a step."
)
@card_options
@fixing_options
@reporting_options(stderr=True, near="script")
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def run(
    *,
    is_module: bool,
    device: str,
    gpus: int,
    steps: int | None,
    strict: bool,
    repair: bool,
    profile: bool,
    gpu_model: str | None,
    gpu_memory: int | None,
    fixing: Fixing | None,
    reporting: Reporting,
    script: str,
    args: tuple[str, ...],
) -> None:
    """Run a program on a simulated GPU, and name every stray.

    The program runs as it is, and computes real values on the CPU. Options go before SCRIPT; what follows it
    is the program's own. SCRIPT can be a notebook.

    The program really runs: it can overwrite a checkpoint, or log to an experiment tracker.
    """
    require_simulable(device, gpus, profile=profile, gpu_model=gpu_model, gpu_memory=gpu_memory)
    if fixing and device == NATIVE:
        raise click.UsageError("--fix and --diff do not work with --device native.")
    from torchstray.mend.automatic import repairing
    from torchstray.running import Program, RunOptions, UnusableProgramError

    options = RunOptions(
        device=device,
        gpus=gpus,
        strict=strict,
        steps=steps,
        extras=(repairing,) if repair else (),
        gpu_model=gpu_model or DEFAULT_GPU_MODEL,
        gpu_memory=gpu_memory,
        checks_memory=bool(gpu_model or gpu_memory),
        profile=profile,
    )

    def publish(outcome: "Outcome") -> int:
        report = replace(outcome.report, summary=outcome.report.summary + fixed)
        status = reporting.publish(report, has_failed=bool(outcome.status))
        return outcome.status or status

    try:
        program, fixed = Program(script, args, is_module), ""
        if fixing:
            from torchstray.fixing.jobs import RunJob

            _, fixed = fixing.apply(RunJob(program, options), reporting)
        launch(program, options, publish)
    except UnusableProgramError as error:
        raise UnusableInput(str(error)) from None


def launch(program: "Program", options: "RunOptions", publish: Callable[["Outcome"], int]) -> NoReturn:
    """Run the program, and exit with the status that `publish` gives."""
    from torchstray.running import run_and_exit, run_program

    invocation = click.get_current_context().find_object(Invocation)
    if invocation and invocation.owns_process:
        run_and_exit(program, options, publish)
    sys.exit(publish(run_program(program, options)))
