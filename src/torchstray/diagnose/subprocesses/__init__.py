"""How the Pythons that a program starts come to share its simulation.

Their environment names a function, and puts `startup/sitecustomize.py` first on their path. That calls the
function when torch has been imported, so a Python that never imports torch pays nothing.

The function imports much of torchstray, and would fail on a module that was itself in the middle of importing
torch. So each package that needs torch imports it first, in an `__init__.py` that holds nothing else.
"""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torchstray.compat.patching import Patch, patched
from torchstray.compat.processes import own_fork_server

_VARIABLE = "_TORCHSTRAY_INHERITANCE"
_STARTUP = str(Path(__file__).with_name("startup"))
_REASON = "Every launcher passes its environment on."


@contextmanager
def inherited(join: Callable[..., object], *arguments: str | int | None) -> Iterator[None]:
    """Have each Python of this installation that is started meanwhile call `join(*arguments)`.

    What that returns is kept alive until the process ends.
    """
    plan = {"prefix": sys.prefix, "module": join.__module__, "name": join.__name__, "arguments": arguments}
    if os.environ.get(_VARIABLE) == json.dumps(plan):
        yield
        return
    path = filter(None, [_STARTUP, os.environ.get("PYTHONPATH")])
    variables = {_VARIABLE: json.dumps(plan), "PYTHONPATH": os.pathsep.join(path)}
    with patched(Patch(os.environ, *variable, _REASON) for variable in variables.items()), own_fork_server():
        yield
