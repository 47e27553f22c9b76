"""Telling the user where something went wrong, or was left undone."""

import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torchstray.compat.frames import is_internal
from torchstray.report.wording import first_few

_MOST_NAMED = 8


def warn(message: str) -> None:
    """Blame the user's line, however deep in torch the call is."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and (
        is_internal(frame.f_code.co_filename) or "contextlib" in frame.f_code.co_filename
    ):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"torchstray: {message}", stacklevel=level)


def listed(paths: Iterable[str]) -> str:
    return first_few([f"`{path}`" for path in dict.fromkeys(paths)], _MOST_NAMED)


def explain(error: BaseException, sentence: str) -> None:
    """Keep the error and its type, so that `except torch.OutOfMemoryError` still catches it."""
    if len(error.args) == 1 and type(error.args[0]) is str and str(error) == error.args[0]:
        error.args = (f"{error}\n{sentence}",)
    else:
        error.add_note(sentence)


@contextmanager
def naming(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        explain(error, f"torchstray could not {action} `{path}`.")
        raise
