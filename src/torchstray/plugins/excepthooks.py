"""`torchstray.install`: a note on each device error that nothing catches."""

import sys
import threading
from collections.abc import Callable
from typing import Any


def install() -> None:
    """Explain uncaught device errors from now on, in the main thread, in other threads and in IPython.

    It watches nothing and does not import torch, so it costs nothing until an error occurs.
    The hooks that were in place still print the error. Calling it again changes nothing.

    >>> torchstray.install()  # Once, at the top of the training script.
    """
    if not isinstance(sys.excepthook, _Explaining):
        sys.excepthook = _Explaining(sys.excepthook, lambda _kind, error, _traceback: error)
    explain_in_threads()
    if (ipython := sys.modules.get("IPython")) and (shell := ipython.get_ipython()):
        # IPython prints errors itself, and calls neither hook.
        shell.extension_manager.load_extension("torchstray")


def explain_in_threads() -> None:
    if not isinstance(threading.excepthook, _Explaining):
        threading.excepthook = _Explaining(threading.excepthook, lambda failure: failure.exc_value)


def explain(error: BaseException | None) -> None:
    """Add a note to `error`, if it is a device error that has none yet."""
    if error is not None and "torch" in sys.modules:
        from torchstray.postmortem import annotate

        annotate(error)


class _Explaining:
    """An exception hook that explains the error, and then hands it to the hook that it replaced."""

    def __init__(self, earlier: Callable[..., object], error_in: Callable[..., BaseException | None]) -> None:
        self._earlier = earlier
        self._error_in = error_in

    def __call__(self, *arguments: Any) -> None:
        try:
            explain(self._error_in(*arguments))
        finally:
            self._earlier(*arguments)
