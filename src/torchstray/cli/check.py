"""`torchstray check`."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import click

from torchstray.cli.options import Reporting, reporting_options
from torchstray.lint.files.discovery import Discovery, discover
from torchstray.lint.files.workspace import Workspace
from torchstray.lint.runner import Checker, available_cores
from torchstray.report.finding import Finding, FixSafety, Severity
from torchstray.report.report import Report
from torchstray.report.sources import Sources
from torchstray.report.wording import counted, printable
from torchstray.report.writing import replace_file

_FILES_WORTH_A_BAR = 50


@click.command()
@click.argument(
    "paths", nargs=-1, type=click.Path(exists=True, allow_dash=True, readable=False, path_type=Path)
)
@click.option(
    "--fix", is_flag=True, help="Apply the fixes that are shown to keep results and checkpoint keys."
)
@click.option(
    "--unsafe-fixes",
    is_flag=True,
    help="With --fix or --diff: also those that may change results, or what is trained or saved.",
)
@click.option("--diff", is_flag=True, help="Print the fixes as a patch, and write nothing.")
@click.option(
    "--jobs", type=click.IntRange(min=1), metavar="N", help="Processes to use.  [default: all cores]"
)
@click.option("--stdin-filename", metavar="FILE", help="The file that the text of - stands for.")
@reporting_options(fail_on=Severity.WARNING, notes=False, near="paths")
def check(
    paths: tuple[Path, ...],
    fix: bool,
    unsafe_fixes: bool,
    diff: bool,
    jobs: int | None,
    stdin_filename: str | None,
    reporting: Reporting,
) -> None:
    """Find strays in source, without running or importing it.

    PATHS are Python files, notebooks or folders: by default the current folder. With -, the source is
    read from stdin, and --fix writes the result to stdout.
    """
    if unsafe_fixes and not (fix or diff):
        raise click.UsageError("--unsafe-fixes needs --fix or --diff.")
    piped = Path("-") in paths or (stdin_filename is not None and not paths)
    if piped and len(paths) > 1:
        raise click.UsageError("- cannot be given together with other paths.")
    if stdin_filename is not None and not piped:
        raise click.UsageError("--stdin-filename needs - in place of the paths.")

    workspace, settings = Workspace(), reporting.settings
    name = os.path.realpath(stdin_filename or "<stdin>")
    if piped:
        workspace.pending[name] = sys.stdin.buffer.read()
    found = discover([Path(name)] if piped else paths or [Path()], settings.exclude, settings.root)
    with _progress(len(found.files)) as advance:
        checker = Checker(found.files, workspace, jobs or available_cores(), advance)
        checker.check()
    if fix or diff:
        checker.fix(lambda: _wanted(reporting, workspace, unsafe_fixes))

    if diff:
        status = _print_diff(checker)
    elif fix and piped:
        sys.stdout.buffer.write(workspace.content(name))
        status = _publish(checker, found, replace(reporting, stream=reporting.messages))
    else:
        _write(checker, found)
        status = _publish(checker, found, reporting)
    sys.exit(2 if _complain(found.problems | checker.problems) else status)


@contextmanager
def _progress(total: int) -> Iterator[Callable[[], None]]:
    if total < _FILES_WORTH_A_BAR or not sys.stderr.isatty():
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import Progress

    # With no thread of its own to refresh it, the bar is safe to have while workers are forked.
    with Progress(console=Console(stderr=True), transient=True, auto_refresh=False) as bar:
        task = bar.add_task("Checking", total=total)
        yield lambda: bar.update(task, advance=1, refresh=bar.tasks[task].completed % 10 == 0)


def _wanted(reporting: Reporting, workspace: Workspace, unsafe: bool) -> Callable[[Finding], bool]:
    sources = workspace.sources()
    return lambda finding: (unsafe or finding.fix is FixSafety.SAFE) and reporting.keeps(finding, sources)


def _write(checker: Checker, found: Discovery) -> None:
    for path in list(checker.originals):
        try:
            replace_file(Path(path), checker.workspace.content(path))
        except OSError as error:
            found.problems[path] = f"its fixes could not be written: {error.strerror}"
            checker.undo(path)


def _print_diff(checker: Checker) -> int:
    from torchstray.lint.files.diff import unified_diff

    names = Sources()
    for path, original in checker.originals.items():
        sys.stdout.buffer.write(unified_diff(names.name(path), original, checker.workspace.content(path)))
    sys.stdout.buffer.flush()
    click.echo(f"Would fix {_tally(checker)}.", err=True)
    return int(bool(checker.originals))


def _tally(checker: Checker) -> str:
    return f"{counted(sum(checker.fixed.values()), 'finding')} in {counted(len(checker.fixed), 'file')}"


def _publish(checker: Checker, found: Discovery, reporting: Reporting) -> int:
    unchecked = checker.unchecked
    if reporting.baseline:
        unread = [*checker.problems, *found.problems]
        reporting = replace(reporting, baseline=reporting.baseline.keeping(unread))
    summary = f"Checked {counted(len(found.files) - len(unchecked), 'file')}."
    summary += f" Fixed {_tally(checker)}." if checker.fixed else ""
    caveats = (f"{counted(len(unchecked), 'file')} could not be checked.",) if unchecked else ()
    findings = tuple(each.finding for each in checker.diagnostics)
    return reporting.publish(Report(findings, summary, caveats), checker.workspace.sources())


def _complain(problems: dict[str, str]) -> bool:
    names = Sources()
    for path, problem in problems.items():
        click.echo(printable(f"Error: {names.name(path)}: {problem}."), err=True)
    return bool(problems)
