"""What each child process has found and done so far, in a file that the first process reads."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from torchstray.report.json_format import from_data, to_data
from torchstray.report.report import Report

_SUFFIX = ".json"


@dataclass(frozen=True)
class ChildResult:
    report: Report
    steps: int = 0
    operations: int = 0
    reached_steps: bool = False
    """Whether `--steps` ended the process."""
    was_not_simulated: bool = False
    """Whether a limit of the simulator ended the process."""
    processes: int = 0
    """How many used the device."""
    pid: int = 0

    def write(self, stem: Path) -> None:
        write_atomically(
            stem.with_suffix(_SUFFIX), json.dumps(vars(self) | {"report": to_data(self.report)}).encode()
        )


def total(results: Sequence[ChildResult]) -> ChildResult:
    """Findings are sorted, so that the one that is kept of each cause does not depend on process ids."""
    findings = sorted((finding for result in results for finding in result.report.findings), key=repr)
    caveats = sorted({caveat for result in results for caveat in result.report.caveats})
    return ChildResult(
        Report(
            tuple(findings), caveats=tuple(caveats), complete=all(each.report.complete for each in results)
        ),
        sum(result.steps for result in results),
        sum(result.operations for result in results),
        any(result.reached_steps for result in results),
        any(result.was_not_simulated for result in results),
        sum(result.operations > 0 for result in results),
    )


def results_in(folder: Path) -> list[ChildResult]:
    records = []
    for path in sorted(folder.glob(f"*{_SUFFIX}")):
        with suppress(FileNotFoundError):  # The progress line asks from another thread, as the run ends.
            records.append(json.loads(path.read_text()))
    return [ChildResult(**record | {"report": from_data(record["report"])}) for record in records]


def new_stem(folder: Path) -> Path:
    """A name for this process's files. A process id can be used twice in a long run."""
    return folder / f"{os.getpid()}-{os.urandom(4).hex()}"


def write_atomically(file: Path, content: bytes) -> None:
    """Write in one step, since the writer can be killed at any time. Does nothing once the run is over."""
    draft = file.with_suffix(".draft")
    with suppress(FileNotFoundError):
        draft.write_bytes(content)
        draft.replace(file)
