"""The `[tool.torchstray]` table of `pyproject.toml`."""

import tomllib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

from torchstray.report.choices import SettingError, choose, choose_rule
from torchstray.report.finding import Location, Severity
from torchstray.rules import Rule

FAIL_LEVELS = (Severity.ERROR, Severity.WARNING)


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"
    SARIF = "sarif"
    GITHUB = "github"
    HTML = "html"


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A field is None where each command has its own default."""

    select: frozenset[Rule] = frozenset(Rule)
    ignore: frozenset[Rule] = frozenset()
    fail_on: Severity | None = None
    notes: bool | None = None
    format: Format = Format.TEXT
    baseline: Path | None = None
    exclude: tuple[str, ...] = ()
    """Patterns in the syntax of `.gitignore`, relative to `root`."""
    whole_loops: tuple[Location, ...] = ()
    """Those that `dry-run` must not cut. Line 0 stands for every loop of its file."""
    root: Path = field(default_factory=Path.cwd)
    """The directory of the `pyproject.toml` that was read, or else the one where the search began."""

    @property
    def rules(self) -> frozenset[Rule]:
        """The rules that are reported."""
        return self.select - self.ignore


def load_settings(start: Path, *others: Path) -> Settings:
    """Read the nearest `[tool.torchstray]` at or above `start`; failing that, above each of `others`."""
    for origin in (start, *others):
        directory = origin.resolve()
        for file in (each / "pyproject.toml" for each in (directory, *directory.parents)):
            if (table := _table_in(file)) is not None:
                return _settings_from(table, file)
    origin = (start, *others)[-1].resolve()
    return Settings(root=origin if origin.is_dir() else origin.parent)


def _table_in(file: Path) -> object:
    try:
        tools = tomllib.loads(file.read_text("utf-8-sig")).get("tool") if file.is_file() else None
    except (OSError, ValueError) as error:
        raise SettingError(f"Cannot read {file}: {error}") from None
    return tools.get("torchstray") if isinstance(tools, dict) else None


def _settings_from(table: object, file: Path) -> Settings:
    where = f"[tool.torchstray] in {file}"
    if not isinstance(table, dict):
        raise SettingError(f"{where} must be a table, not {table!r}.")
    values: dict[str, Any] = {}
    readers = _READERS | {
        "whole-loops": lambda value: tuple(place_of_loop(each, file.parent) for each in _strings(value))
    }
    for key, value in table.items():
        try:
            values[key.replace("-", "_")] = readers[choose(key, readers, "key")](value)
        except SettingError as error:
            culprit = f"`{key}` of {where}" if key in readers else where
            raise SettingError(f"{culprit}: {error}") from None
    settings = Settings(root=file.parent, **values)
    return replace(settings, baseline=settings.baseline and file.parent / settings.baseline)


def place_of_loop(text: str, directory: Path) -> Location:
    """Read `train.py:42`, or `train.py` for all its loops. A relative name starts from `directory`."""
    name, _, line = text.rpartition(":")
    name, line = (name, line) if line.isdecimal() else (text, "0")
    if not (directory / name).is_file():
        raise SettingError(f"Expected FILE or FILE:LINE, and there is no file {name!r}.")
    return Location(str(directory / name), int(line))


def _strings(value: object) -> tuple[str, ...]:
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise SettingError(f"Expected a list of strings, not {value!r}.")
    return tuple(value)


def _rules(value: object) -> frozenset[Rule]:
    return frozenset(map(choose_rule, _strings(value)))


def _selection(value: object) -> frozenset[Rule]:
    if value == []:
        raise SettingError("An empty list would report nothing. Leave the key out to select every rule.")
    return _rules(value)


def _switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise SettingError(f"Expected true or false, not {value!r}.")
    return value


def _file(value: object) -> Path:
    if not isinstance(value, str) or not value:
        raise SettingError(f"Expected the name of a file, not {value!r}.")
    return Path(value)


_READERS: dict[str, Callable[[object], object]] = {
    "select": _selection,
    "ignore": _rules,
    "fail-on": lambda value: choose(value, FAIL_LEVELS, "severity"),
    "notes": _switch,
    "format": lambda value: choose(value, Format, "format"),
    "baseline": _file,
    "exclude": _strings,
}
