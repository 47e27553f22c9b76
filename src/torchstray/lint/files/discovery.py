"""Which files a list of paths stands for."""

import os
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

SOURCE_SUFFIXES = (".py", ".ipynb")
_NEVER_SOURCE = frozenset({"__pycache__", "node_modules", "site-packages", "__pypackages__"})
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


@dataclass(frozen=True)
class _Patterns:
    """Patterns in the syntax of `.gitignore`, with the folder that they start from."""

    root: Path
    spec: "GitIgnoreSpec"

    def verdict(self, path: Path, is_folder: bool) -> bool | None:
        """True to skip, False for a `!` pattern, None if no pattern matches."""
        if not path.is_relative_to(self.root) or path == self.root:
            return None
        return self.spec.check_file(path.relative_to(self.root).as_posix() + "/" * is_folder).include


def _patterns(root: Path, lines: Sequence[str]) -> list[_Patterns]:
    if not lines:
        return []
    from pathspec import GitIgnoreSpec  # Slow to import, and most runs of the editor's kind need none.

    def is_valid(line: str) -> bool:
        try:
            GitIgnoreSpec.from_lines([line])
        except (ValueError, re.error, RecursionError, OverflowError):  # git matches nothing with it.
            return False
        return True

    with warnings.catch_warnings(action="ignore"):  # `re` warns of patterns such as `[[:digit:]]`.
        return [_Patterns(root, GitIgnoreSpec.from_lines(filter(is_valid, lines)))]


def _gitignore(folder: Path) -> list[_Patterns]:
    file = folder / ".gitignore"
    try:
        return (
            _patterns(folder, file.read_text("utf-8-sig", "replace").splitlines()) if file.is_file() else []
        )
    except OSError:
        return []


def _skipped(path: Path, is_folder: bool, layers: Sequence[_Patterns]) -> bool:
    verdicts = (patterns.verdict(path, is_folder) for patterns in reversed(layers))
    return next((verdict for verdict in verdicts if verdict is not None), False)


@dataclass
class Discovery:
    files: list[str] = field(default_factory=list)
    """Absolute, with links resolved, each once."""
    problems: dict[str, str] = field(default_factory=dict)


def discover(
    paths: Sequence[Path], exclude: Sequence[str], root: Path, suffixes: tuple[str, ...] = SOURCE_SUFFIXES
) -> Discovery:
    """`exclude` applies to named files too, because a pre-commit hook names every file."""
    found, excluded = Discovery(), _patterns(root, exclude)
    for given in paths:
        path = Path(os.path.realpath(given))
        if path.is_dir():
            ignored = _ignored_above(path)
            # Naming a folder that git ignores is a wish to have it checked.
            ignored = [] if _skipped(path, True, ignored) else ignored
            found.files += _walk(path, suffixes, ignored, excluded, found.problems)
        elif not _skipped(path, False, excluded):
            found.files.append(str(path))
    found.files = list(dict.fromkeys(found.files))
    return found


def _ignored_above(folder: Path) -> list[_Patterns]:
    """The `.gitignore` files between the top of the repository and `folder`."""
    chain = [folder, *folder.parents]
    top = next((index for index, each in enumerate(chain) if os.path.lexists(each / ".git")), 0)
    return [patterns for each in reversed(chain[1 : top + 1]) for patterns in _gitignore(each)]


def _walk(
    top: Path,
    suffixes: tuple[str, ...],
    ignored: list[_Patterns],
    excluded: list[_Patterns],
    problems: dict[str, str],
) -> Iterator[str]:
    todo = [(top, ignored)]
    while todo:
        folder, layers = todo.pop()
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            problems[str(folder)] = f"it cannot be read: {error.strerror}"
            continue
        names = {entry.name for entry in entries}
        if folder != top and names.intersection(_ENVIRONMENT_MARKS):
            continue
        layers = layers + _gitignore(folder) if ".gitignore" in names else layers
        folders = []
        for entry in entries:
            # A link to a folder is not followed, which also ends every loop.
            path, is_folder = Path(entry.path), entry.is_dir(follow_symlinks=False)
            wanted = entry.name not in _NEVER_SOURCE if is_folder else entry.name.endswith(suffixes)
            if not wanted or entry.name.startswith(".") or _skipped(path, is_folder, layers + excluded):
                continue
            if is_folder:
                folders.append((path, layers))
            elif entry.is_symlink():
                yield os.path.realpath(path)
            elif entry.is_file():
                yield entry.path
        todo += reversed(folders)
