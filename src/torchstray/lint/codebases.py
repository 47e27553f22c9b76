"""Find the project that a checked file belongs to."""

import os
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

from torchstray.library_folders import LIBRARY_FOLDERS
from torchstray.lint.codebase import Codebase
from torchstray.lint.files.discovery import SOURCE_SUFFIXES, discover
from torchstray.lint.files.workspace import Workspace
from torchstray.lint.project import Project
from torchstray.lint.safety.verdict import NotShownError

_PACKAGING_FILES = ("pyproject.toml", "setup.py", "setup.cfg", "requirements.txt")
_MAX_FILES = 20_000
_MAX_HELD_CHARACTERS = 10_000_000
"""Past this much source the trees are dropped, so that memory does not grow with the project."""


class Codebases:
    """They show the workspace as it is now. After an edit, make a new one."""

    def __init__(self, checked: Sequence[str], workspace: Workspace) -> None:
        self._checked, self._workspace = checked, workspace
        self._files_under = cache(self._files_under_root)
        self._by_root: dict[Path, Codebase] = {}

    def around(self, file: str) -> Codebase:
        path = Path(file)
        # Text from standard input that stands for no file belongs to no project.
        root = path if path.name == "<stdin>" else _project_root(path)
        if root not in self._by_root or self._by_root[root].characters > _MAX_HELD_CHARACTERS:
            files = partial(self._files_under, root)
            self._by_root[root] = Codebase(
                Project(self._workspace), files, root if root != path else path.parent
            )
        return self._by_root[root]

    def _files_under_root(self, root: Path, suffixes: tuple[str, ...]) -> list[str]:
        """Those that are excluded from checking still run, so only what git ignores is left out."""
        files = discover([root], (), root, suffixes).files if root.is_dir() else []
        if len(files) > _MAX_FILES:
            raise NotShownError(f"{root} has more than {_MAX_FILES:,} files, too many to search")
        return list(dict.fromkeys([*files, *self._checked])) if suffixes == SOURCE_SUFFIXES else files


def _project_root(file: Path) -> Path:
    """The repository around `file`, or else its distribution, the working directory, or its package."""
    package = file.parent
    while (package / "__init__.py").is_file() and package.parent != package:
        if package.parent.name in LIBRARY_FOLDERS:
            return package
        package = package.parent
    above = [
        folder for folder in (package, *package.parents) if folder != Path.home() and folder.parent != folder
    ]
    for marks in ((".git",), _PACKAGING_FILES):
        for folder in above:
            if any(os.path.lexists(folder / mark) for mark in marks):
                return folder
    return Path.cwd() if Path.cwd() in above else package
