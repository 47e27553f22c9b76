"""Settle each claim against all of its project's source."""

from torchstray.lint.codebase import Codebase
from torchstray.lint.codebases import Codebases
from torchstray.lint.files.source import UnusableFileError
from torchstray.lint.safety.verdict import Claim, NotShownError, Safe, Safety, Unsafe


class Prover:
    def __init__(self, codebases: Codebases) -> None:
        self._codebases = codebases
        self._verdicts: dict[Claim, Safe | Unsafe] = {}

    def settle(self, safety: Safety, path: str) -> Safe | Unsafe:
        """The verdict on a fix of the file at `path`."""
        if isinstance(safety, Safe | Unsafe):
            return safety
        if safety not in self._verdicts:
            self._verdicts[safety] = _prove(safety, self._codebases.around(path))
        return self._verdicts[safety]


def _prove(claim: Claim, code: Codebase) -> Safe | Unsafe:
    try:
        claim.prove(code)
    except NotShownError as error:
        return Unsafe(str(error))
    except (UnusableFileError, RecursionError):
        return Unsafe("the code around it could not be followed")
    return Safe()
