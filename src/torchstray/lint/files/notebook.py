"""A Jupyter notebook as one Python source, with edits written back to its cells."""

import json
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from torchstray.lint.files.ipython import PythonCell, as_python, blanked
from torchstray.lint.files.notebook_json import with_edited_cells
from torchstray.lint.files.source import LINE_END, Edit, Source, UnusableFileError
from torchstray.report.finding import Location


@dataclass(frozen=True)
class Cell:
    index: int
    """Among all the cells of the notebook, from 0."""
    written: str
    python: PythonCell
    offset: int
    """Where it starts in the text of the whole notebook."""
    first_line: int

    def as_written(self, edit: Edit) -> Edit:
        """An edit of the notebook's text, as an edit of what the cell holds."""
        starts = list(accumulate(map(len, self.python.lines), initial=self.offset))
        start, end = (
            offset
            - self.offset
            + sum(n for line, column, n in self.python.cuts if starts[line] + column <= offset)
            for offset in (edit.start, edit.end)
        )
        return Edit(start, end, re.sub(r"\n(?![\r\n])", "\n" + self.python.margin, edit.text))


class Notebook(Source):
    """The code cells, joined. A cell that cannot be parsed is blank, so that the others are still read."""

    def __init__(self, name: str, content: bytes) -> None:
        self._content = content
        self.cells: list[Cell] = []
        pieces, offset, line = [], 0, 1
        for index, written in _code_cells(content):
            python = as_python(written)
            self.cells.append(Cell(index, written, python, offset, line))
            text = blanked(python.text) if python.error else python.text
            pieces.append(text + ("\r\n" if text.endswith("\r") else "\n"))
            offset += len(pieces[-1])
            line += len(LINE_END.findall(pieces[-1]))
        super().__init__(name, "".join(pieces))

    @property
    def problem(self) -> str | None:
        broken = [(cell.index + 1, error) for cell in self.cells if (error := cell.python.error)]
        if not broken:
            return None
        number, error = broken[0]
        others = f", and so were {len(broken) - 1} more" if len(broken) > 1 else ""
        place = Location(self.name, error.lineno or 1, number)
        return f"{self._cannot_parse(place, error)}. That cell was left out{others}"

    @property
    def unread(self) -> str:
        unread = []
        for cell in self.cells:
            lines = LINE_END.split(cell.written)
            skipped = [lines[number - 1] for number in cell.python.skipped]
            unread += lines if cell.python.error else skipped
        return "\n".join(unread)

    def locate(self, line: int) -> Location:
        cell = self.cells[bisect_right(self.cells, line, key=lambda cell: cell.first_line) - 1]
        return Location(self.name, line - cell.first_line + 1, cell.index + 1)

    def rewritten(self, edits: Sequence[Edit]) -> bytes:
        by_cell = defaultdict(list)
        for edit in edits:
            cell = self.cells[bisect_right(self.cells, edit.start, key=lambda cell: cell.offset) - 1]
            by_cell[cell.index].append(cell.as_written(edit))
        return with_edited_cells(self._content, by_cell)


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
