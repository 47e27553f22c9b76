"""The flags that `run`, `audit` and `check` share."""

import functools
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import click

from torchstray import __version__
from torchstray.report.baseline import Baseline, load_baseline
from torchstray.report.choices import SettingError, choose_rule
from torchstray.report.finding import Severity
from torchstray.report.publishing import Reporting as Reporting
from torchstray.report.settings import FAIL_LEVELS, Format, Settings, load_settings
from torchstray.report.statuses import UNUSABLE
from torchstray.report.terminal import StandardStream
from torchstray.rules import Rule

Command = Callable[..., Any]


class UnusableInput(click.ClickException):
    """Ends with status 2, like a usage error, but without the usage, which would not help."""

    exit_code = UNUSABLE


@dataclass(frozen=True)
class _Flags:
    format: str | None
    output: str | None
    select: frozenset[Rule]
    ignore: frozenset[Rule]
    fail_on: str | None
    notes: bool | None
    baseline: str | None
    write_baseline: bool


def reporting_options(
    *, fail_on: Severity = Severity.ERROR, notes: bool = True, stderr: bool = False, near: str | None = None
) -> Callable[[Command], Command]:
    """Add the shared flags to a command, which gets them as one keyword argument, `reporting`.

    `fail_on`, `notes` and `stderr` are the command's defaults. `near` names its parameter that holds the
    user's path or paths: settings are looked for from there first, and then from the working directory.
    """

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_reporting(*args: Any, **kwargs: Any) -> Any:
            flags = _Flags(**{field.name: kwargs.pop(field.name) for field in fields(_Flags)})
            try:
                project = load_settings(_common_place(kwargs[near] if near else None), Path.cwd())
                reporting = _reporting(flags, _merged(flags, project, fail_on, notes), stderr)
            except SettingError as error:
                raise UnusableInput(str(error)) from None
            return command(*args, reporting=reporting, **kwargs)

        decorated: Command = with_reporting
        for option in reversed(_options(fail_on, notes, stderr)):
            decorated = option(decorated)
        return decorated

    return decorate


def _options(fail_on: Severity, notes: bool, stderr: bool) -> list[Callable[[Command], Command]]:
    rule_list = functools.partial(click.option, metavar="RULE,...", multiple=True, callback=_rules)
    return [
        click.option(
            "--format",
            type=click.Choice([each.value for each in Format]),
            help="How to write the report.  [default: text]",
        ),
        click.option(
            "--output",
            metavar="FILE",
            help="Write the report to FILE" + (", or with - to stdout, not to stderr." if stderr else "."),
        ),
        rule_list("--select", help="Report only these rules."),
        rule_list("--ignore", help="Do not report these rules."),
        click.option(
            "--fail-on",
            type=click.Choice([each.value for each in FAIL_LEVELS]),
            help=f"The least severity that ends with status 1.  [default: {fail_on}]",
        ),
        click.option(
            "--notes/--no-notes",
            default=None,
            help=f"Show harmless findings too.  [default: {'notes' if notes else 'no-notes'}]",
        ),
        click.option("--baseline", metavar="FILE", help="Report only the findings that FILE does not hold."),
        click.option("--write-baseline", is_flag=True, help="Accept today's findings into the baseline."),
    ]


def _rules(_context: click.Context, _parameter: click.Parameter, lists: Sequence[str]) -> frozenset[Rule]:
    names = [name.strip() for each in lists for name in each.strip(", ").split(",")]
    try:
        return frozenset(map(choose_rule, names))
    except SettingError as error:
        raise click.BadParameter(str(error)) from None


def _common_place(given: str | Path | Sequence[str | Path] | None) -> Path:
    names = [given] if isinstance(given, str | Path) else given or []
    try:
        return Path(os.path.commonpath([Path(name).absolute() for name in names]))
    except ValueError:  # There are none, or they are on different drives.
        return Path.cwd()


def _merged(flags: _Flags, project: Settings, fail_on: Severity, notes: bool) -> Settings:
    """A flag wins over the project's setting, which wins over the command's default."""
    return replace(
        project,
        select=flags.select or project.select,
        ignore=(project.ignore - flags.select) | flags.ignore,
        fail_on=Severity(flags.fail_on or project.fail_on or fail_on),
        notes=next(each for each in (flags.notes, project.notes, notes) if each is not None),
        format=Format(flags.format or project.format),
        baseline=project.baseline if flags.baseline is None else Path(flags.baseline).absolute(),
    )


def _reporting(flags: _Flags, settings: Settings, stderr: bool) -> Reporting:
    output = None if flags.output is None or flags.output == "-" else Path(flags.output).absolute()
    if output is not None:
        require_writable(output, "--output")
        if output.suffix in (".py", ".ipynb") or output == settings.baseline:
            raise SettingError(f"--output would put a report in place of {output}. Name another file.")
    messages = StandardStream(sys.stderr, 2)
    return Reporting(
        settings=settings,
        version=__version__,
        directory=Path.cwd(),
        stream=messages if stderr and flags.output is None else StandardStream(sys.stdout, 1),
        messages=messages,
        output=output,
        baseline=_baseline(settings.baseline, flags.write_baseline),
        write_baseline=flags.write_baseline,
    )


def _baseline(file: Path | None, write: bool) -> Baseline | None:
    if file is None:
        if write:
            raise click.UsageError("--write-baseline needs --baseline FILE, or `baseline` in pyproject.toml.")
        return None
    if write:
        require_writable(file, "--baseline")
    return load_baseline(file, click.get_current_context().command.name or "", missing_ok=write)


def require_writable(file: Path, flag: str) -> None:
    """Try it, since permissions do not tell everything. What is there is left as it is."""
    try:
        if not file.exists():
            file.touch()
            file.resolve().unlink()
        elif (
            not file.is_fifo()
        ):  # Opening a pipe waits for its reader, and closing it sends that reader away.
            file.open("a").close()
    except OSError as error:
        raise click.BadParameter(f"Cannot write {file}: {error.strerror}.", param_hint=f"'{flag}'") from None
