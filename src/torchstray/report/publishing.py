"""From what a command found to what its user gets: the filters, the baseline, the format, the status."""

import sys
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from torchstray.report import github, html_format, json_format, sarif, terminal, text, wording
from torchstray.report.baseline import Baseline
from torchstray.report.choices import SettingError
from torchstray.report.finding import Finding, Severity
from torchstray.report.ignoring import IgnoreComments
from torchstray.report.report import Report
from torchstray.report.settings import Format, Settings
from torchstray.report.sources import Sources


@dataclass(frozen=True, kw_only=True)
class Reporting:
    """How one command is to report. All is settled before the work, which may change directory or streams."""

    settings: Settings
    """The project's settings, with the flags and the command's defaults applied."""
    version: str
    """That of torchstray."""
    directory: Path
    stream: terminal.StandardStream
    """Where the report goes if there is no `output`."""
    messages: terminal.StandardStream
    """Where to say which files were written."""
    output: Path | None = None
    baseline: Baseline | None = None
    write_baseline: bool = False

    def keeps(self, finding: Finding, sources: Sources | None = None) -> bool:
        """Whether `finding` passes `select`, `ignore` and the ignore comments."""
        comments = IgnoreComments(sources or Sources(directory=self.directory))
        return finding.rule in self.settings.rules and not comments.silence(finding)

    def publish(self, report: Report, sources: Sources | None = None, *, has_failed: bool = False) -> int:
        """Filter `report`, write it, and return the exit status. `has_failed` is about the user's program."""
        sources = sources or Sources(directory=self.directory)
        report = self._filtered(report, sources)
        with suppress(Exception):  # The program may have closed, removed or replaced it.
            sys.stdout.flush()  # In a log of both streams, the program's own output comes first.
        try:
            report = self._beyond_baseline(report, sources, has_failed or bool(report.faults))
            self._write(report, sources)
        except SettingError as error:
            # The work may have taken hours, so its result is shown rather than lost.
            terminal.show(report, sources, self.messages.usable())
            self._say(f"Error: {error}")
            return 2
        if report.faults:
            return 2
        return int(bool(report.at_least(self.settings.fail_on or Severity.ERROR)))

    def _filtered(self, report: Report, sources: Sources) -> Report:
        comments, rules = IgnoreComments(sources), self.settings.rules
        shown = report.findings if self.settings.notes else report.at_least(Severity.WARNING)
        kept = (each for each in shown if each.rule in rules and not comments.silence(each))
        return replace(report, findings=tuple(kept))

    def _beyond_baseline(self, report: Report, sources: Sources, is_partial: bool) -> Report:
        """A partial report only adds to the baseline, since it may have missed what is there."""
        if (baseline := self.baseline) is None:
            return report
        if self.write_baseline:
            accepted = baseline.accepting(report.findings, self.settings.rules, sources)
            kept = baseline.entries if is_partial else Counter()
            baseline = replace(accepted, entries=accepted.entries | kept)
            baseline.write()
            self._say(f"Wrote the baseline {sources.name(str(baseline.file))}.")
        new = baseline.new(report.findings, sources)
        if not (known := len(report.findings) - len(new)):
            return report
        summary = f"{report.summary} The baseline hides {wording.counted(known, 'known finding')}."
        return replace(report, findings=tuple(new), summary=summary.lstrip())

    def _write(self, report: Report, sources: Sources) -> None:
        if self.output is not None:
            try:
                self.output.write_text(self._render(report, sources), "utf-8", "backslashreplace")
            except OSError as error:
                raise SettingError(f"Cannot write {self.output}: {error.strerror}.") from None
            self._say(f"{wording.tally(report)} Wrote the report to {sources.name(str(self.output))}.")
        elif self.settings.format is Format.TEXT:
            terminal.show(report, sources, self.stream.usable())
        else:
            terminal.write(self._render(report, sources), self.stream.usable())

    def _render(self, report: Report, sources: Sources) -> str:
        match self.settings.format:
            case Format.TEXT:
                return text.render(report, sources)
            case Format.JSON:
                return json_format.render(report)
            case Format.SARIF:
                return sarif.render(report, sources, self.version)
            case Format.GITHUB:
                return github.render(report, sources)
            case Format.HTML:
                return html_format.render(report, sources)

    def _say(self, sentence: str) -> None:
        terminal.write(f"{wording.printable(sentence)}\n", self.messages.usable())
