"""The IPython extension: `%load_ext torchstray` and `%torchstray`."""

import linecache
import re
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torchstray.compat.patching import Patch, patched
from torchstray.device_names import BACKENDS
from torchstray.plugins.excepthooks import explain, explain_in_threads
from torchstray.plugins.switch import Setting, Switch

_MAGIC = "torchstray"
_ARGUMENTS = re.compile(rf"(?P<device>{'|'.join(BACKENDS)})(?:\s+--gpus[ =]\s*(?P<gpus>\d+))?|off|")
_USAGE = "Write `%torchstray cuda`, `%torchstray xla`, `%torchstray cuda --gpus 2` or `%torchstray off`."


def load_ipython_extension(shell: Any) -> None:
    """Explain the device errors of every cell, and add the magic `%torchstray`."""
    unload_ipython_extension(shell)
    explain_in_threads()
    shell.register_magic_function(_Extension(shell).torchstray, "line", _MAGIC)


def unload_ipython_extension(shell: Any) -> None:
    if magic := shell.magics_manager.magics["line"].pop(_MAGIC, None):
        magic.__self__.close()


class _Extension:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._switch = Switch()
        self._show = shell.showtraceback
        self._exit = ExitStack()
        reason = "IPython has room for one custom handler of errors, which may be taken."
        self._exit.enter_context(patched([Patch(shell, "showtraceback", self._showtraceback, reason)]))

    def close(self) -> None:
        self._switch.turn_to(None)
        self._exit.close()

    def torchstray(self, line: str) -> None:
        """Switch the simulated device for the cells that follow.

        %torchstray cuda [--gpus N]   simulate CUDA
        %torchstray mps               simulate an Apple GPU
        %torchstray xla               simulate XLA
        %torchstray off               use the machine's own devices
        %torchstray                   say which is in force
        """
        from IPython.core.error import UsageError

        asked = _ARGUMENTS.fullmatch(line.partition("#")[0].strip())
        if asked is None:
            raise UsageError(_USAGE)
        try:
            if asked[0]:
                self._switch.turn_to(
                    Setting(asked["device"], int(asked["gpus"] or 1)) if asked["device"] else None
                )
        except ValueError as error:
            raise UsageError(str(error)) from None
        setting = self._switch.setting
        print(f"torchstray: simulating {setting}" if setting else "torchstray: simulating nothing")

    def _showtraceback(self, exc_tuple: Any = None, *args: Any, **kwargs: Any) -> Any:
        error = exc_tuple[1] if exc_tuple else sys.exception()
        explain(error)
        if error is not None and (notes := getattr(error, "__notes__", None)):
            error.__notes__ = [self._with_prompts(n) if str(n).startswith(_MAGIC) else n for n in notes]
        return self._show(exc_tuple, *args, **kwargs)

    def _with_prompts(self, note: str) -> str:
        """Call a cell `In[3]`, as the traceback does, and not by the file under which it was compiled."""
        for file in list(linecache.cache):
            name = Path(file).name
            if name in note and (label := self._shell.compile.format_code_name(file)):
                note = re.sub(rf"(?<!\S)(\S*[/\\])?{re.escape(name)}(?=:\d)", label[1], note)
        return note
