"""`torchstray selfcheck`."""

import platform
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from torchstray import __version__
from torchstray.cli.options import UnusableInput, require_writable
from torchstray.device_names import BACKENDS
from torchstray.report import terminal
from torchstray.report.wording import counted, printable
from torchstray.selfcheck.outcomes import Suite

if TYPE_CHECKING:
    from torchstray.selfcheck.results import Results

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command()
@click.option(
    "--device", type=click.Choice(list(BACKENDS)), help="The real device.  [default: the first found]"
)
@click.option(
    "--only", type=click.Choice([each.value for each in Suite]), multiple=True, help="Run only these probes."
)
@click.option("--output", type=_FILE, metavar="FILE", help="Write every outcome to FILE, as JSON.")
@click.option("--replay", type=_FILE, metavar="FILE", help="Take the real outcomes from an earlier --output.")
@click.option(
    "--time-limit",
    type=click.IntRange(min=1),
    default=270,
    show_default=True,
    metavar="SECONDS",
    help="Leave out the probes that are not reached by then.",
)
def selfcheck(
    device: str | None, only: tuple[str, ...], output: Path | None, replay: Path | None, time_limit: int
) -> None:
    """Compare the simulator with this machine's real accelerator.

    It ends with status 0 if they agree, 1 if they differ, and 2 if nothing could be compared.
    """
    if output:
        require_writable(output, "--output")
        if output.suffix != ".json" and output.is_file():
            raise UnusableInput(f"--output would replace {output}. Name a .json file.")
    from torchstray.selfcheck.supervisor import WorkerError

    suites, earlier = [*map(Suite, only)] or list(Suite), _read(replay) if replay else None
    try:
        results = _compare(device, suites, earlier, time_limit)
    except WorkerError as error:
        raise UnusableInput(f"The probes could not start: {printable(str(error))}") from None
    terminal.write(f"{results}\n", sys.stdout)
    if output:
        output.write_text(results.to_json(), encoding="utf-8")
        click.echo(f"Wrote every outcome to {output}.", err=True)
    sys.exit(1 if results.differences else 0 if results.compared else 2)


def _compare(
    device: str | None, suites: list[Suite], earlier: "Results | None", time_limit: int
) -> "Results":
    import torch

    from torchstray.selfcheck.results import Results
    from torchstray.selfcheck.supervisor import Supervisor

    supervisor = Supervisor(time_limit)
    accelerator = earlier.accelerator if earlier else supervisor.discover(device)
    if accelerator is None:
        raise UnusableInput(
            f"torch {torch.__version__} finds no {device or 'accelerator'} on this machine, so there is "
            "nothing to compare the simulator with. For XLA, install torch-xla and set PJRT_DEVICE."
        )
    if device not in (None, accelerator.kind):
        raise UnusableInput(f"The file is of a {accelerator.kind} device, and --device says {device}.")

    def announce(probes: int) -> None:
        if not probes:
            raise UnusableInput(
                f"There are no probes of {', '.join(suites)} for this {accelerator.kind} device."
            )
        name = printable(accelerator.name)
        click.echo(f"Running {counted(probes, 'probe')} for {name}, for {time_limit} s at most.", err=True)

    recorded = {(each.suite, each.probe): each.real for each in earlier.comparisons} if earlier else None
    versions = {
        "torchstray": __version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.mac_ver()[0]}".strip(),
    }
    comparisons = supervisor.compare(accelerator, suites, announce, recorded)
    return Results(accelerator, earlier.versions if earlier else versions, comparisons)


def _read(file: Path) -> "Results":
    from torchstray.selfcheck.results import Results

    try:
        return Results.from_json(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UnusableInput(f"Cannot read {file}: {error.strerror}.") from None
    except ValueError as error:
        raise UnusableInput(f"Cannot replay {file}: {printable(str(error))}.") from None
