"""Running a script or a module as `python` would."""

import builtins
import importlib.machinery
import os
import pkgutil
import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from torchstray.compat.rewriting import compile_source


class UnusableProgramError(Exception):
    """There is nothing of that name to run."""


@dataclass(frozen=True)
class Program:
    target: str
    """A script's path, or a module's name."""
    args: tuple[str, ...] = ()
    is_module: bool = False

    def __post_init__(self) -> None:
        if not self.is_module and not Path(self.target).exists():
            raise UnusableProgramError(f"can't open file {self.target!r}: no such file or directory")

    @contextmanager
    def as_main(self) -> Iterator[ModuleType]:
        """Give the program a `__main__`, a `sys.argv` and a `sys.path` of its own."""
        saved = sys.modules["__main__"], sys.argv, sys.path[:]
        sys.modules["__main__"] = main = ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __annotations__={})
        sys.argv = ["-m" if self.is_module else self.target, *self.args]
        if not sys.flags.safe_path:
            sys.path[0] = self.home()
        try:
            yield main
        finally:
            sys.modules["__main__"], sys.argv, sys.path[:] = saved

    def execute(self, main: ModuleType) -> None:
        if self.is_module:
            _run_module(self.target, alter_argv=True)
        elif self._is_package():
            sys.path[:] = dict.fromkeys([self.home(), *sys.path])
            _run_module("__main__", alter_argv=False)
        else:
            path = os.path.abspath(self.target)  # noqa: PTH100 - Python leaves links in `__file__` as they are.
            loader = importlib.machinery.SourceFileLoader("__main__", path)
            vars(main).update(__file__=path, __cached__=None, __loader__=loader)
            try:
                source = loader.get_data(path)
            except OSError as error:
                raise UnusableProgramError(f"can't open file {self.target!r}: {error.strerror}") from None
            exec(compile_source(source, path), vars(main))

    def _is_package(self) -> bool:
        """A folder or a zip file, which runs its `__main__.py`."""
        return pkgutil.get_importer(self.target) is not None

    def home(self) -> str:
        """The folder that Python puts first on `sys.path`."""
        if self.is_module:
            return str(Path.cwd())
        path = Path(self.target)
        return str(path.absolute() if self._is_package() else path.resolve().parent)


def _run_module(name: str, alter_argv: bool) -> None:
    """What `python -m` calls. The public `run_module` drops the program's globals too early."""
    try:
        runpy._run_module_as_main(name, alter_argv)  # type: ignore[attr-defined]
    except SystemExit as stop:
        if isinstance(stop.__context__, runpy._Error):  # type: ignore[attr-defined]
            raise UnusableProgramError(str(stop.__context__)) from None
        raise
