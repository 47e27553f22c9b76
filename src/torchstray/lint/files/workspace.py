"""The files as the checker sees them: those on disk, under the contents that are not written yet."""

import stat
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from torchstray.lint.files.notebook import Notebook
from torchstray.lint.files.source import Source, UnusableFileError
from torchstray.report.sources import Sources

MAX_FILE_BYTES = 200_000_000
"""Far above the limit on source, because a notebook is mostly outputs."""


@dataclass(frozen=True)
class Workspace:
    pending: dict[str, bytes] = field(default_factory=dict)
    """By absolute path: standard input, and the results of fixes."""

    def content(self, path: str) -> bytes:
        if path in self.pending:
            return self.pending[path]
        try:
            status = Path(path).stat()
            if not stat.S_ISREG(status.st_mode):
                raise UnusableFileError("it is not a regular file")
            if status.st_size > MAX_FILE_BYTES:
                raise UnusableFileError(f"it is larger than {MAX_FILE_BYTES:,} bytes")
            return Path(path).read_bytes()
        except OSError as error:
            raise UnusableFileError(f"it cannot be read: {error.strerror}") from error

    def source(self, path: str) -> Source:
        return open_source(path, self.content(path))

    def sources(self) -> Sources:
        """The same files, for a report."""
        texts = {}
        for path, content in self.pending.items():
            with suppress(UnusableFileError):
                is_notebook = path.endswith(".ipynb")
                texts[path] = content.decode(errors="replace") if is_notebook else self.source(path).text
        return Sources(texts)


def open_source(path: str, content: bytes) -> Source:
    return Notebook(path, content) if path.endswith(".ipynb") else Source.decode(path, content)
