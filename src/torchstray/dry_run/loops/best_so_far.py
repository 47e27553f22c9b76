"""Comparisons of a result with the best one yet. Made-up results need not improve, or stop improving.

Late iterations improve, so that the best model is saved. Where the job stops early, the last one does not.
"""

from collections.abc import Sequence
from typing import Any

from torchstray.dry_run.loops.comparisons import OPERATORS, as_number
from torchstray.dry_run.loops.counters import RunningLoop
from torchstray.dry_run.loops.sites import ComparisonSite, Improvement


class BestSoFar:
    def __init__(self, site: ComparisonSite, improvement: Improvement) -> None:
        self.site = site
        self._improvement = improvement
        self._has_improved = False
        self._asked = 0

    def answer(self, left: Any, right: Any, loops: Sequence[RunningLoop]) -> bool | None:
        """None if the program's own answer stands."""
        numbers = as_number(left, of_any_tensor=True), as_number(right, of_any_tensor=True)
        if None in numbers:
            return None
        self._asked += 1
        is_better = natural = bool(OPERATORS[self.site.operator](*numbers)) == self._improvement.answer
        # One that is asked many times in an iteration is a search, such as for the best match of a box.
        if loops and loops[-1].is_late and self._asked <= loops[-1].ran:
            is_given_up = self._improvement.has_patience and self._has_improved and loops[-1].is_at_last_stop
            is_better = not is_given_up
        elif self._asked == 1 and numbers == (
            0,
            0,
        ):  # A real accuracy would beat the 0 that `best` starts at.
            is_better = True
        self._has_improved |= is_better
        return None if is_better == natural else is_better == self._improvement.answer
