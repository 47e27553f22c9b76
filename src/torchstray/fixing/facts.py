"""What a run saw on the lines that it was asked to watch. Plain data, which comes back from a subprocess."""

import ast
from dataclasses import dataclass, field
from enum import Enum, auto

from torchstray.report.finding import Location


class ValueKind(Enum):
    TENSOR = auto()
    MODULE = auto()
    OPTIMIZER = auto()
    LOADER = auto()
    DEVICE = auto()
    LIST = auto()
    TUPLE = auto()
    DICT = auto()
    MOVABLE = auto()
    """Another object that holds tensors and has a `to`, such as a tokenizer's batch."""
    FACTORY = auto()
    """A function of torch's that makes a tensor, and takes `device=`."""
    OTHER = auto()


@dataclass(frozen=True)
class Fact:
    """One value, without its data."""

    kind: ValueKind
    devices: frozenset[str] = frozenset()
    """Of the value itself, or of the tensors in it."""
    dtype: str | None = None
    """Only a floating-point one."""
    is_scalar: bool = False
    is_contiguous: bool = True
    is_trainable: bool = False
    """Whether it is a leaf that needs gradients."""
    has_parameters: bool = False
    items: frozenset["Fact"] = frozenset()
    """Of a list, a tuple or a dict."""


Facts = frozenset[Fact]
"""All the values that one expression had."""

Position = tuple[str, int, int, int, int | None]


def position_in(statement: ast.stmt, node: ast.expr) -> Position:
    """Lines count from the statement, so that a notebook's cell and its whole text agree."""
    first, last = node.lineno - statement.lineno, (node.end_lineno or node.lineno) - statement.lineno
    return type(node).__name__, first, node.col_offset, last, node.end_col_offset


@dataclass
class Observation:
    """Of one statement, over all the times that it ran."""

    expressions: dict[Position, set[Fact]] = field(default_factory=dict)
    variables: dict[str, set[Fact]] | None = None
    """What could be read just before it, every time. A key is code: `x`, `self.mask`, `args.device`."""

    def add_variables(self, variables: dict[str, set[Fact]]) -> None:
        known = variables if self.variables is None else self.variables
        self.variables = {code: known[code] | facts for code, facts in variables.items() if code in known}

    def merge(self, other: "Observation") -> None:
        """Take in what another process saw."""
        for position, facts in other.expressions.items():
            self.expressions.setdefault(position, set()).update(facts)
        if other.variables is not None:
            self.add_variables(other.variables)


Observations = dict[Location, Observation]
"""By the first line of the statement."""
