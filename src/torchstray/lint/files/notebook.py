"""A Jupyter notebook as one Python source, with edits written back to its cells."""

import ast
import json
import re
import warnings
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torchstray.lint.files.source import LINE, LINE_END, Edit, Source, UnusableFileError, edited
from torchstray.report.finding import Location

_CELL_MAGIC = re.compile(r"\s*%%(\w+)")
_MAGICS_THAT_RUN_PYTHON = frozenset({"time", "timeit", "capture", "prun", "debug"})
_ESCAPE = re.compile(
    r"""[ \t]*(?:
        [%!?]                                   # %magic, !shell, ?help
      | [\w., ]+=[ \t]*[%!]                     # files = !ls
      | [\w.*]+\?\??\s*$                        # name?
      | (?:pip|conda|cd|ls|pwd|cat|mkdir|rm|cp|mv)[ ]+[\w./~-]   # magics that need no %
    )""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class _CodeCell:
    index: int
    """Among all the cells of the notebook, from 0."""
    text: str
    offset: int
    first_line: int


class Notebook(Source):
    """The code cells, joined. Magics are blanked to the same length, so that offsets hold in the cells."""

    def __init__(self, name: str, content: bytes) -> None:
        self._content = content
        self._cells: list[_CodeCell] = []
        pieces, offset, line = [], 0, 1
        for index, text in _code_cells(content):
            python = _as_python(text) + ("\r\n" if text.endswith("\r") else "\n")
            self._cells.append(_CodeCell(index, text, offset, line))
            pieces.append(python)
            offset += len(python)
            line += len(LINE_END.findall(python))
        super().__init__(name, "".join(pieces))

    def locate(self, line: int) -> Location:
        cell = self._cells[bisect_right(self._cells, line, key=lambda cell: cell.first_line) - 1]
        return Location(self.name, line - cell.first_line + 1, cell.index + 1)

    def rewritten(self, edits: Sequence[Edit]) -> bytes:
        document = json.loads(self._content)
        for cell in self._cells:
            own = [
                Edit(edit.start - cell.offset, edit.end - cell.offset, edit.text)
                for edit in edits
                if cell.offset <= edit.start <= cell.offset + len(cell.text)
            ]
            if own:
                entry, text = document["cells"][cell.index], edited(cell.text, own)
                entry["source"] = text if isinstance(entry["source"], str) else LINE.findall(text)
        return _dump_like(self._content, document)


def _code_cells(content: bytes) -> list[tuple[int, str]]:
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise UnusableFileError(f"it is not a notebook, because its JSON is broken: {error}") from error
    try:
        language = document.get("metadata", {}).get("kernelspec", {}).get("language") or "python"
        cells = [
            (index, "".join(cell["source"]))
            for index, cell in enumerate(document["cells"])
            if cell["cell_type"] == "code"
        ]
        return cells if language.lower().startswith("python") else []
    except (AttributeError, KeyError, TypeError) as error:
        raise UnusableFileError("it is not a notebook of format 4, with a list of cells") from error


def _as_python(text: str) -> str:
    lines = LINE.findall(text)
    magic = _CELL_MAGIC.match(text)
    if magic and magic[1] not in _MAGICS_THAT_RUN_PYTHON:
        return re.sub(r"[^\r\n]", " ", text)
    # A line that starts with % or != may continue an expression, so only the parser can tell a magic.
    while (number := _first_bad_line("".join(lines))) and number <= len(lines):
        while number > 1 and lines[number - 2].rstrip().endswith("\\"):
            number -= 1
        if not _ESCAPE.match(lines[number - 1]):
            break
        _blank_command(lines, number - 1)
    return "".join(lines)


def _first_bad_line(text: str) -> int | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse(text)
    except SyntaxError as error:
        return error.lineno
    except (ValueError, RecursionError, MemoryError):
        pass  # Parsing the whole notebook meets it again, and reports it.
    return None


def _blank_command(lines: list[str], index: int) -> None:
    """Put a `0`, which keeps a block from being empty, in place of a command and its continuations."""
    line = lines[index]
    indent = len(line) - len(line.lstrip(" \t"))
    lines[index] = line[:indent] + "0" + re.sub(r"[^\r\n]", " ", line[indent + 1 :])
    while line.rstrip().endswith("\\") and index + 1 < len(lines):
        index += 1
        line = lines[index]
        lines[index] = re.sub(r"[^\r\n]", " ", line)


def _dump_like(original: bytes, document: Any) -> bytes:
    """Serialise with the indent, escaping, line ends and encoding that the file had."""
    encoding = json.detect_encoding(original)
    before = original.decode(encoding, "surrogatepass")
    indent = re.match(r"\s*\{\r?\n([ \t]*)", before)
    compact = not indent and '": ' not in before[:40]
    text = json.dumps(
        document,
        indent=indent[1] if indent else None,
        separators=(",", ":") if compact else None,
        ensure_ascii=before.isascii(),
    )
    if "\r\n" in before:
        text = text.replace("\n", "\r\n")
    return (text + before[len(before.rstrip()) :]).encode(encoding, "backslashreplace")
