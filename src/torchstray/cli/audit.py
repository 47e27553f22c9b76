"""`torchstray audit`."""

import sys

import click

from torchstray.cli.options import Reporting, UnusableInput, reporting_options
from torchstray.device_names import BACKENDS, DEFAULT_DEVICE


@click.command()
@click.argument("target", metavar="FILE_OR_MODULE:NAME")
@click.option(
    "--input",
    "inputs",
    metavar="[NAME=]SHAPE[:DTYPE] | FUNCTION",
    multiple=True,
    help="One argument of the model, such as 2x3x224x224 or tokens=2x16:long; repeat it for more. "
    "Or a function that returns them all, as NAME in the same file or as FILE_OR_MODULE:NAME.",
)
@click.option(
    "--device",
    type=click.Choice([*BACKENDS]),
    default=DEFAULT_DEVICE,
    show_default=True,
    help="Where to move.",
)
@click.option("--dtype", metavar="DTYPE", help="Also cast the model, for example to bfloat16.")
@reporting_options()
def audit(
    *, target: str, inputs: tuple[str, ...], device: str, dtype: str | None, reporting: Reporting
) -> None:
    """Say what a move would do to one model.

    NAME is a model, or a class or function that builds one from no arguments. With --input, the move, a call
    and a backward pass are tried on a simulated device, and each stray is graded by what happened.
    """
    from torchstray.auditing.targets import UnusableTargetError, audit_target

    try:
        report = audit_target(target, inputs, device, dtype)
    except UnusableTargetError as error:
        raise UnusableInput(str(error)) from None
    sys.exit(reporting.publish(report))
