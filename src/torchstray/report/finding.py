"""The one type in which every command says what it found."""

from dataclasses import dataclass
from enum import StrEnum

from torchstray.rules import Rule


class Severity(StrEnum):
    """How much harm a finding shows. Each member equals its name as a string.

    >>> torchstray.Severity.ERROR == "error"
    True
    """

    ERROR = "error"
    """It crashes on the target device, or the model silently trains or computes wrongly."""
    WARNING = "warning"
    """It is left behind or split, and harm is likely but not shown."""
    NOTE = "note"
    """It is harmless or already repaired, but worth knowing."""

    def __repr__(self) -> str:
        return repr(self.value)

    @property
    def rank(self) -> int:
        """Larger is worse."""
        return (Severity.NOTE, Severity.WARNING, Severity.ERROR).index(self)


class FixSafety(StrEnum):
    SAFE = "safe"
    """It keeps results on the CPU and the keys of a checkpoint. `--fix` applies it."""
    UNSAFE = "unsafe"
    """It changes what is trained or saved, or was not shown to keep it, so it needs `--unsafe-fixes` too."""

    def __repr__(self) -> str:
        return repr(self.value)


@dataclass(frozen=True)
class Location:
    """A line of source. In a notebook, `line` counts from the top of `cell`. Both start at 1.

    >>> torchstray.Location("train.ipynb", line=3, cell=2).cell
    2
    """

    file: str
    line: int
    cell: int | None = None


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One cause of trouble, however many tensors or calls it touches.

    >>> model = nn.Module()
    >>> model.heads = [nn.Linear(2, 2)]
    >>> finding = torchstray.audit(model).findings[0]
    >>> print(finding.severity, finding.rule, finding.path)
    error unregistered-module heads[0]
    """

    rule: Rule
    severity: Severity
    message: str
    """What is wrong, in the user's own names."""
    path: str | None = None
    """From the root model, as Python would spell it. In `check`: `Class.attribute`."""
    file: str | None = None
    line: int | None = None
    """The line to change: where the stray was made or assigned, not where it did harm."""
    cell: int | None = None
    used_at: Location | None = None
    """The user's line where it did harm."""
    raises: str | None = None
    """The first line of the error that the real device raises at `used_at`."""
    detail: str = ""
    """Why it happens and what follows from it, in a sentence or three."""
    help: str = ""
    """The remedy, as code that can be pasted."""
    fix: FixSafety | None = None
    """The kind of edit that `check --fix` has for it, if it has one."""

    @property
    def location(self) -> Location | None:
        """The line to change, if it is known."""
        if self.file is None or self.line is None:
            return None
        return Location(self.file, self.line, self.cell)
