"""Joins the parent's simulation when this Python imports torch, and hands over to any other `sitecustomize`.

Every Python that the program starts runs this, so it imports nothing until it must, and uses no new syntax.
"""

import os
import sys
from importlib import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

_VARIABLE = "_TORCHSTRAY_INHERITANCE"
_COMMAND = "torchstray.cli"


class _JoinOnImport:
    def __init__(self, plan: str) -> None:
        self._plan = plan
        self._is_waiting = True

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name != "torch" or not self._is_waiting:
            return None
        finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def exec_module(module: "ModuleType") -> None:
            self._is_waiting = False
            execute(module)
            self._join()

        spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec

    def _join(self) -> None:
        plan = import_module("json").loads(self._plan)
        # Another installation may lack torchstray, and our own command chooses its own simulation.
        if plan["prefix"] == sys.prefix and _COMMAND not in sys.modules:
            self._kept = getattr(import_module(plan["module"]), plan["name"])(*plan["arguments"])


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if os.path.join(entry, "sitecustomize.py") != __file__]  # noqa: PTH118
    if _VARIABLE in os.environ:
        sys.meta_path.insert(0, _JoinOnImport(os.environ[_VARIABLE]))
    # If there is no other, Python takes the error to mean that there was none at all, and says nothing.
    del sys.modules[__name__]
    import_module(__name__)
