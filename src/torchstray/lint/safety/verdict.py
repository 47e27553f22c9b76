"""The safety of a fix. Every `Fix` has one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torchstray.lint.codebase import Codebase


@dataclass(frozen=True)
class Safe:
    """It was shown to keep the program's results and the keys of its checkpoints."""


@dataclass(frozen=True)
class Unsafe:
    reason: str
    """What it changes, or what could not be shown. It completes "The fix is unsafe: ...\""""


class Claim(ABC):
    """What must be true of the project for a fix to be safe. It is plain data, so a worker can return it."""

    @abstractmethod
    def prove(self, code: Codebase) -> None:
        """Raise `NotShownError` unless the source shows it."""


Safety = Safe | Unsafe | Claim


class NotShownError(Exception):
    """A proof has ended without its result. The text is the reason for `Unsafe`."""
