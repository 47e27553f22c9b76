"""`--fix`, `--unsafe-fixes` and `--diff` of `run` and `dry-run`."""

import functools
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from torchstray.cli import Invocation
from torchstray.cli.options import Command, Reporting, UnusableInput
from torchstray.report.sources import Sources
from torchstray.report.wording import printable
from torchstray.report.writing import replace_file

if TYPE_CHECKING:
    from torchstray.fixing.jobs import DryRunJob, Job, RunJob
    from torchstray.fixing.search import EditSearch

JobT = TypeVar("JobT", "RunJob", "DryRunJob")

_FLAGS = {
    "--fix": "First edit the source, and keep the edits that another run proves.",
    "--unsafe-fixes": "With --fix or --diff: also those that may change the results.",
    "--diff": "Print the proved edits as a patch, and write nothing.",
}


@dataclass(frozen=True)
class Fixing:
    allows_unsafe: bool
    writes: bool

    def apply(self, job: JobT, reporting: Reporting) -> tuple[JobT, str]:
        """Write the proved edits. Gives the job to run now, and a sentence for its report.

        `--diff` prints the edits instead, and exits.
        """
        from torchstray.fixing.account import account, tally

        search, names = self._search(job, reporting), Sources(directory=reporting.directory)
        # These two read the files as they were.
        text = account(search, names, self.writes)
        job = job.relocated(search.relocation_to(search.version.code))
        if self.writes:
            _write(search, names)
        else:
            _print_diff(search, names)
        click.echo(text, err=True, nl=False)
        if not self.writes:
            if failure := search.version.trial.error:
                _say(f"The program fails: {failure}")
            _say(f"Would fix {tally(search)}.")
            sys.exit(1 if search.fixed else search.version.trial.outcome.status)
        return job, f" Fixed {tally(search)}." if search.fixed else ""

    def _search(self, job: "Job", reporting: Reporting) -> "EditSearch":
        from torchstray.fixing.code import Code
        from torchstray.fixing.search import EditSearch
        from torchstray.fixing.trials import TrialError, Trials
        from torchstray.overlay import OverlayError

        invocation = click.get_current_context().find_object(Invocation)
        program = job.program
        roots = [Path(os.path.realpath(each)) for each in (program.home(), reporting.directory)]
        search = EditSearch(
            job,
            Trials(may_fork=bool(invocation and invocation.owns_process), warn=_say),
            Code(roots, scripts=() if program.is_module else (program.target,)),
            lambda finding, code: reporting.keeps(finding, code.workspace.sources()),
            self.allows_unsafe,
            lambda finding: _show_progress(f"Trying edits: {finding.message}"),
        )
        _show_progress("Running the program, with no file changed, to see what needs fixing.")
        try:
            search.run()
        except (TrialError, OverlayError) as error:
            raise UnusableInput(printable(f"Nothing was fixed: {error}")) from None
        return search


def fixing_options(command: Command) -> Command:
    """Add the three flags to a command with `--repair`. It gets `fixing`, which is None without them."""

    @functools.wraps(command)
    def with_fixing(*args: Any, fix: bool, unsafe_fixes: bool, diff: bool, **kwargs: Any) -> Any:
        if unsafe_fixes and not (fix or diff):
            raise click.UsageError("--unsafe-fixes needs --fix or --diff.")
        if (fix or diff) and kwargs["repair"]:
            raise click.UsageError(
                "--fix and --diff do not work with --repair, which hides what needs fixing."
            )
        return command(*args, fixing=Fixing(unsafe_fixes, not diff) if fix or diff else None, **kwargs)

    decorated: Command = with_fixing
    for flag, sentence in reversed(_FLAGS.items()):
        decorated = click.option(flag, is_flag=True, help=sentence)(decorated)
    return decorated


def _say(sentence: str) -> None:
    click.echo(printable(sentence), err=True)


def _show_progress(sentence: str) -> None:
    if sys.stderr.isatty():
        click.secho(printable(sentence), err=True, dim=True)


def _write(search: "EditSearch", names: Sources) -> None:
    """All the files or none, since the edits were proved together."""
    written: list[str] = []
    for path, content in search.version.code.edited.items():
        try:
            if Path(path).read_bytes() != search.originals[path]:
                raise OSError(0, "it changed while the program ran")
            replace_file(Path(path), content)
            written.append(path)
        except OSError as error:
            for each in written:
                replace_file(Path(each), search.originals[each])
            problem = f"Nothing was fixed, because {names.name(path)} cannot be written: {error.strerror}."
            raise UnusableInput(printable(problem)) from None


def _print_diff(search: "EditSearch", names: Sources) -> None:
    from torchstray.lint.files.diff import unified_diff

    for path, content in search.version.code.edited.items():
        sys.stdout.buffer.write(unified_diff(names.name(path), search.originals[path], content))
    sys.stdout.buffer.flush()
