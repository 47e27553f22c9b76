"""A Python file as text and tree, and the way back to bytes."""

import ast
import io
import re
import sys
import tokenize
import warnings
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from torchstray.lint.files.literals import without_long_tables
from torchstray.report.finding import Location

MAX_SOURCE_CHARACTERS = 5_000_000
"""A tree takes about 50 times the memory of its text."""
_MAX_COMMAS = 500_000
"""The parser needs about a kilobyte for each element of a list."""

# `str.splitlines` also breaks at form feeds and Unicode separators, which the parser does not.
LINE_END = re.compile(r"\r\n|\r|\n")
LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")

_RUNNING = f"{sys.version_info.major}.{sys.version_info.minor}"

Positioned = ast.expr | ast.stmt


class UnusableFileError(Exception):
    """A file cannot be checked or rewritten. The text is one line that says why."""


@dataclass(frozen=True)
class Edit:
    """Put `text` in place of the characters from `start` up to `end`."""

    start: int
    end: int
    text: str


def edited(text: str, edits: Sequence[Edit]) -> str:
    """Apply edits that are in order and do not overlap."""
    pieces, done = [], 0
    for edit in edits:
        pieces += [text[done : edit.start], edit.text]
        done = edit.end
    return "".join(pieces) + text[done:]


class Source:
    """The text of one file, with its own line ends."""

    def __init__(self, name: str, text: str, encoding: str = "utf-8") -> None:
        self.name = name
        self.text = text
        self.encoding = encoding

    @classmethod
    def decode(cls, name: str, content: bytes) -> "Source":
        if b"\0" in content:
            raise UnusableFileError("it is binary or UTF-16, not Python source")
        try:
            head = b"\n".join(content[:4096].splitlines()[:2]) if b"\r" in content[:4096] else content
            encoding, _ = tokenize.detect_encoding(io.BytesIO(head).readline)
            return cls(name, content.decode(encoding), encoding)
        except (SyntaxError, UnicodeError, LookupError) as error:
            raise UnusableFileError(f"it cannot be decoded: {error}") from error

    def rewritten(self, edits: Sequence[Edit]) -> bytes:
        """The whole file after `edits`."""
        return edited(self.text, edits).encode(self.encoding)

    def parse(self) -> ast.Module:
        if len(self.text) > MAX_SOURCE_CHARACTERS:
            raise UnusableFileError(f"it has more than {MAX_SOURCE_CHARACTERS:,} characters of source")
        code = without_long_tables(self.text)
        if code.count(",") > _MAX_COMMAS:
            raise UnusableFileError(f"it has more than {_MAX_COMMAS:,} commas outside tables of literals")
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.parse(code)
        except SyntaxError as error:
            raise UnusableFileError(self._cannot_parse(self.locate(error.lineno or 1), error)) from error
        except (RecursionError, MemoryError) as error:
            raise UnusableFileError("it is nested too deeply for Python's parser") from error
        except ValueError as error:
            raise UnusableFileError(f"it cannot be parsed: {error}") from error

    @property
    def problem(self) -> str | None:
        """Why a part of the file is not in `text`."""
        return None

    @property
    def unread(self) -> str:
        """What the file may run that is not in `text`."""
        return ""

    @staticmethod
    def _cannot_parse(place: Location, error: SyntaxError) -> str:
        cell = f"cell {place.cell}, " if place.cell else ""
        return f"Python {_RUNNING} cannot parse {cell}line {place.line}: {error.msg}"

    def locate(self, line: int) -> Location:
        return Location(self.name, line)

    @cached_property
    def _line_starts(self) -> list[int]:
        if "\r" not in self.text:  # The same, several times as fast.
            return [0, *accumulate(len(line) + 1 for line in self.text.split("\n")[:-1]), len(self.text)]
        return [0, *(match.end() for match in LINE_END.finditer(self.text)), len(self.text)]

    @cached_property
    def checksum(self) -> int:
        return zlib.crc32(self.text.encode(errors="surrogatepass"))

    @cached_property
    def newline(self) -> str:
        match = LINE_END.search(self.text)
        return match.group() if match else "\n"

    def line_start(self, line: int) -> int:
        return self._line_starts[line - 1]

    def line_end(self, line: int) -> int:
        """The offset of the line's line end."""
        return self.line_start(line) + len(self.lines(line, line).rstrip("\r\n"))

    def lines(self, first: int, last: int) -> str:
        return self.text[self._line_starts[first - 1] : self._line_starts[last]]

    def lines_of(self, node: Positioned) -> str:
        return self.lines(node.lineno, node.end_lineno or node.lineno)

    def start(self, node: Positioned) -> int:
        return self._offset(node.lineno, node.col_offset)

    def end(self, node: Positioned) -> int:
        return self._offset(node.end_lineno or node.lineno, node.end_col_offset or 0)

    def segment(self, node: Positioned) -> str:
        return self.text[self.start(node) : self.end(node)]

    def _offset(self, line: int, column: int) -> int:
        # The parser counts columns in UTF-8 bytes.
        return self.line_start(line) + len(self.lines(line, line).encode()[:column].decode(errors="ignore"))
