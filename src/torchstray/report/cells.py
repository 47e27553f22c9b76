"""The name under which a notebook's cell is compiled. It reads as a report would name the cell."""

import re

from torchstray.report.finding import Location

_CELL = re.compile(r"(.*\.ipynb):cell (\d+)", re.IGNORECASE)


def cell_file(notebook: str, number: int) -> str:
    """`tour.ipynb:cell 3`."""
    return f"{notebook}:cell {number}"


def in_cell(location: Location) -> Location:
    """A line of a `cell_file` as a place in its notebook. Any other location is given back."""
    match = _CELL.fullmatch(location.file)
    return Location(match[1], location.line, int(match[2])) if match else location
