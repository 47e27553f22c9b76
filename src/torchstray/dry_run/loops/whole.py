"""The loops that the user wants whole: by a comment, a setting or a flag."""

import linecache
import re
from collections.abc import Iterable
from pathlib import Path

from torchstray.report.finding import Location

_DIRECTIVE = re.compile(r"#\s*torchstray:\s*whole\b")


class WholeLoops:
    def __init__(self, places: Iterable[Location]) -> None:
        self._places = {(Path(place.file).resolve(), place.line) for place in places}

    def include(self, file: str, lines: Iterable[int]) -> bool:
        """Whether the statement whose header is on these lines is one of them."""
        path = Path(file).resolve() if self._places else None
        return any(
            _DIRECTIVE.search(linecache.getline(file, line))
            or not self._places.isdisjoint({(path, line), (path, 0)})
            for line in lines
        )
