"""A file of accepted findings, so that a project can fail on new ones only."""

import json
import os
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path

from torchstray.report.choices import SettingError
from torchstray.report.finding import Finding, Severity
from torchstray.report.sources import Sources
from torchstray.report.writing import replace_file

VERSION = 1
_KEY = "torchstray-baseline"


@dataclass(frozen=True, order=True)
class Entry:
    """What stays the same about a finding when lines and cells move, or the wording of a message changes."""

    command: str
    file: str
    """Relative to the baseline, so that the checkout can be anywhere."""
    path: str
    rule: str
    severity: str
    code: str
    """The blamed line, without its whitespace."""


@dataclass(frozen=True)
class Baseline:
    """The view that one command has of a baseline. The commands see different faults, so each has its own."""

    file: Path
    command: str
    entries: Counter[Entry]
    unread: frozenset[Path] = frozenset()
    """The files and folders that the command could not read in full. Their entries are never dropped."""

    def keeping(self, unread: Iterable[str]) -> "Baseline":
        return replace(self, unread=frozenset(map(Path, unread)))

    def new(self, findings: Iterable[Finding], sources: Sources) -> list[Finding]:
        """Those of `findings` that are not accepted. An entry with a count of two accepts only two."""
        left = self.entries.copy()
        new = []
        for finding in findings:
            entry = self._entry(finding, sources)
            left[entry] -= 1
            if left[entry] < 0:
                new.append(finding)
        return new

    def accepting(self, findings: Iterable[Finding], rules: Collection[str], sources: Sources) -> "Baseline":
        """With `findings` in place of what this command had accepted under `rules`. Notes never need it."""
        entries = Counter(self._entry(each, sources) for each in findings if each.severity != Severity.NOTE)
        for entry, count in self.entries.items():
            if entry.command != self.command or entry.rule not in rules:
                entries[entry] = count
            elif self.unread and self._is_unread(entry):
                entries[entry] = max(count, entries[entry])
        return Baseline(self.file, self.command, entries)

    def write(self) -> None:
        rows = [asdict(entry) | {"count": count} for entry, count in sorted(self.entries.items())]
        content = (json.dumps({_KEY: VERSION, "entries": rows}, indent=2) + "\n").encode()
        try:
            if self.file.exists():
                replace_file(self.file, content)
            else:
                self.file.write_bytes(content)
        except OSError as error:
            raise SettingError(f"Cannot write the baseline {self.file}: {error.strerror}.") from None

    def _is_unread(self, entry: Entry) -> bool:
        file = Path(os.path.realpath(self.file.parent / entry.file))
        return not self.unread.isdisjoint([file, *file.parents])

    def _entry(self, finding: Finding, sources: Sources) -> Entry:
        file = os.path.relpath(sources.absolute(finding.file), self.file.parent) if finding.file else ""
        code = sources.line(finding.location) if finding.location else None
        return Entry(
            command=self.command,
            file=file.replace(os.sep, "/"),
            path=finding.path or "",
            rule=str(finding.rule),
            severity=str(finding.severity),
            code="".join((code or "").split()),
        )


def load_baseline(file: Path, command: str, *, missing_ok: bool = False) -> Baseline:
    try:
        content = file.read_bytes()
    except FileNotFoundError:
        if not missing_ok:
            raise SettingError(f"The baseline {file} does not exist. --write-baseline creates it.") from None
        content = b""
    except OSError as error:
        raise SettingError(f"Cannot read the baseline {file}: {error.strerror}.") from None
    if missing_ok and not content.strip():
        return Baseline(file, command, Counter())
    try:
        return Baseline(file, command, _entries_in(json.loads(content), file))
    except SettingError:
        raise
    except (ValueError, RecursionError) as error:
        raise SettingError(
            f"{file} is not a usable baseline: {error}. Restore it, or delete it and use --write-baseline."
        ) from None


def _entries_in(data: object, file: Path) -> Counter[Entry]:
    match data:
        case {"torchstray-baseline": int(version)} if version > VERSION:
            raise SettingError(
                f"The baseline {file} has version {version}, and this torchstray reads up to version "
                f"{VERSION}. Upgrade torchstray."
            )
        case {"torchstray-baseline": 1, "entries": list(rows)}:
            entries: Counter[Entry] = Counter()
            for number, row in enumerate(rows, 1):
                entry, count = _parse_row(row, number)
                entries[entry] += count
            return entries
    raise ValueError(f'it lacks "{_KEY}": {VERSION} or a list of "entries"')


def _parse_row(row: object, number: int) -> tuple[Entry, int]:
    values = row if isinstance(row, dict) else {}
    names = [field.name for field in fields(Entry)]
    wrong = [name for name in names if not isinstance(values.get(name), str)]
    if not isinstance(values.get("count"), int) or values["count"] < 1:
        wrong.append("count")
    if wrong:
        raise ValueError(f'entry {number} has no valid "{wrong[0]}"')
    return Entry(*(values[name] for name in names)), values["count"]
