"""Running a notebook's cells in order, in one namespace, with no kernel."""

import __future__

import ast
import asyncio
import inspect
import linecache
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from types import ModuleType

from torchstray.compat.patching import Patch, patched
from torchstray.compat.rewriting import compile_source
from torchstray.lint.files.notebook import Notebook
from torchstray.lint.files.source import UnusableFileError
from torchstray.report.cells import cell_file, in_cell
from torchstray.report.finding import Finding
from torchstray.report.report import Report
from torchstray.report.wording import first_few
from torchstray.running.program import Program, UnusableProgramError

_MOST_NAMED = 5


@dataclass(frozen=True)
class _Cell:
    number: int
    """Among the cells of every type, from 1."""
    file: str
    """The name under which it is compiled."""
    lines: list[str]
    skipped: list[int]
    """The lines where a magic or a shell command starts."""


def is_notebook(program: Program) -> bool:
    return not program.is_module and program.target.lower().endswith(".ipynb")


@dataclass(frozen=True)
class NotebookProgram(Program):
    @contextmanager
    def as_main(self) -> Iterator[ModuleType]:
        """As in Jupyter, the cells run in the notebook's folder and there is no `__file__`."""
        cells = self._cells
        with super().as_main() as main, chdir(Path(self._path).parent), patched(_surroundings()):
            # A time of None tells `linecache` that there is no file to check the lines against.
            linecache.cache.update({cell.file: (0, None, cell.lines, cell.file) for cell in cells})
            vars(main)["display"] = _display
            yield main

    def execute(self, main: ModuleType) -> None:
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        runner = asyncio.Runner()  # It makes no loop until a cell awaits.
        try:
            for cell in self._cells:
                code = compile_source("".join(cell.lines), cell.file, flags)
                flags |= code.co_flags & __future__.annotations.compiler_flag
                result = eval(code, vars(main))
                if code.co_flags & inspect.CO_COROUTINE:
                    runner.run(result)
        finally:
            runner.close()

    def in_cells(self, report: Report) -> Report:
        """`report` with its places as cells of the notebook, and with what was skipped."""
        findings = tuple(map(_finding_in_cell, report.findings))
        caveats = (*self._caveats(), *report.caveats)
        profile = report.profile and report.profile.relocated(in_cell)
        not_run = tuple(replace(block, start=in_cell(block.start)) for block in report.not_run)
        return replace(report, findings=findings, caveats=caveats, profile=profile, not_run=not_run)

    def _caveats(self) -> Iterator[str]:
        places = [f"cell {cell.number}:{line}" for cell in self._cells for line in cell.skipped]
        if places:
            kind = "magics or shell commands" if len(places) > 1 else "magic or shell command"
            yield f"Skipped {len(places)} {kind}, at {first_few(places, _MOST_NAMED)}."

    @cached_property
    def _path(self) -> str:
        return str(Path(self.target).absolute())

    @cached_property
    def _cells(self) -> list[_Cell]:
        try:
            notebook = Notebook(self._path, Path(self._path).read_bytes())
        except OSError as error:
            raise UnusableProgramError(f"can't open file {self.target!r}: {error.strerror}") from None
        except UnusableFileError as error:
            raise UnusableProgramError(f"can't run {self.target!r}: {error}") from None
        if not notebook.text:
            raise UnusableProgramError(f"can't run {self.target!r}: it has no cell of Python code")
        return [
            _Cell(
                cell.index + 1,
                cell_file(self._path, cell.index + 1),
                [line.rstrip("\r\n") + "\n" for line in cell.python.lines],
                cell.python.skipped,
            )
            for cell in notebook.cells
        ]


def _finding_in_cell(finding: Finding) -> Finding:
    finding = replace(finding, used_at=finding.used_at and in_cell(finding.used_at))
    place = finding.location and in_cell(finding.location)
    return replace(finding, file=place.file, cell=place.cell) if place else finding


def _surroundings() -> Iterator[Patch]:
    if "MPLBACKEND" not in os.environ:
        yield Patch(
            os.environ, "MPLBACKEND", "agg", "In a notebook, `plt.show()` opens no window to wait for."
        )
    if sys.excepthook is sys.__excepthook__:
        reason = "Before Python 3.13 the built-in hook shows only the lines of real files."
        yield Patch(sys, "excepthook", traceback.print_exception, reason)


def _display(*values: object, **_options: object) -> None:
    print(*map(repr, values), sep="\n")
