"""Workflow commands, which GitHub Actions shows as annotations on the changed lines."""

import os
from pathlib import Path

from torchstray.report import dry_run, memory_wording, profile_wording, wording
from torchstray.report.finding import Finding, Severity
from torchstray.report.report import Report
from torchstray.report.sources import Sources

_COMMANDS = {Severity.ERROR: "error", Severity.WARNING: "warning", Severity.NOTE: "notice"}
_IN_MESSAGE = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_IN_PROPERTY = _IN_MESSAGE | str.maketrans({":": "%3A", ",": "%2C"})


def render(report: Report, sources: Sources) -> str:
    closing = [f"{wording.tally(report)} {report.summary}".rstrip(), *report.caveats]
    for section in dry_run.sections(report.dry_run, sources):
        closing += [f"{section.label}: {section.heading}", *section.rows]
    if blocks := wording.not_run(report, sources):
        closing += [wording.NOT_RUN_HEADING, *blocks]
    if report.memory:
        closing.append(f"Memory: {memory_wording.in_one_line(report.memory, report.complete)}")
    if profile := report.profile:
        closing.append(f"Profile: {profile.verdict or 'no verdict'} {profile_wording.headline(profile)}.")
    lines = [_annotation(finding, sources) for finding in report.findings]
    # The summary may quote the user too, and is only safe from being read as a command inside one.
    lines.append(_command("notice", {"title": "torchstray"}, "\n".join(map(wording.printable, closing))))
    return "".join(f"{line}\n" for line in lines)


def _annotation(finding: Finding, sources: Sources) -> str:
    properties = {"title": f"torchstray ({finding.rule})"}
    message = wording.explanation(finding, sources)
    if finding.file is not None:
        properties["file"] = _in_repository(finding.file, sources)
        # GitHub shows a notebook as JSON, where the line of a cell means nothing.
        if finding.line is not None and finding.cell is None:
            properties["line"] = str(finding.line)
        # The log shows only the message, so it names the place too.
        message = f"{wording.printable(sources.place(finding.file, finding.line, finding.cell))}: {message}"
    return _command(_COMMANDS[finding.severity], properties, message)


def _in_repository(file: str, sources: Sources) -> str:
    """GitHub matches paths from the root of the checkout, wherever the step runs."""
    root = Path(os.environ.get("GITHUB_WORKSPACE") or sources.directory)
    path = sources.absolute(file)
    return (path.relative_to(root) if path.is_relative_to(root) else Path(sources.name(file))).as_posix()


def _command(name: str, properties: dict[str, str], message: str) -> str:
    pairs = (f"{key}={wording.printable(value.translate(_IN_PROPERTY))}" for key, value in properties.items())
    return f"::{name} {','.join(pairs)}::{message.translate(_IN_MESSAGE)}"
