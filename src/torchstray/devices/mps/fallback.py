"""The variable that lets operators with no kernel for MPS run on the CPU."""

import os
import re
import sys
from functools import cached_property
from linecache import getlines

VARIABLE = "PYTORCH_ENABLE_MPS_FALLBACK"
_IMPORTS_TORCH = re.compile(r"(import|from) torch\b")


class Fallback:
    """torch reads the variable as it is imported, which here is before the program starts.

    So a program that sets it is taken at its word, unless its source plainly imports torch first.
    """

    def __init__(self) -> None:
        self._was_on = self.is_on

    @property
    def is_on(self) -> bool:
        return os.environ.get(VARIABLE, "0").strip() != "0"

    def late_line(self) -> int | None:
        """The line of the main script that switches it on to no effect."""
        return self._line_after_import if self.is_on and not self._was_on else None

    @cached_property
    def _line_after_import(self) -> int | None:
        is_imported = False
        for number, line in enumerate(getlines(getattr(sys.modules["__main__"], "__file__", "")), 1):
            is_imported = is_imported or bool(_IMPORTS_TORCH.match(line))
            if VARIABLE in line.partition("#")[0] and "environ" in line:
                return number if is_imported else None
        return None
