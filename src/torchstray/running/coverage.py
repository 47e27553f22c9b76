"""Finds the user's code that touches tensors and never ran.

A probe goes before each such statement as its file is compiled. Every process of the run adds to one log:
the blocks that it compiled, and each probe when it first runs. So a child that is killed loses nothing.
"""

import ast
import json
import operator
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.compiler import is_dynamo_compiling

from torchstray.analysis.stack import is_installed
from torchstray.compat.logs import append_to_log
from torchstray.diagnose.containment import contained
from torchstray.report.finding import Location
from torchstray.report.report import Block
from torchstray.running.probes import PROBE, insert_probes

_LOG = "coverage.log"


class CoveragePass:
    """A `SourcePass` for the files below the folders of `project`."""

    def __init__(self, folder: Path, project: Sequence[str]) -> None:
        self._project = project
        self._log = _Log(str(folder / _LOG))
        self.names = {PROBE: self._log}

    def wants(self, file: str) -> bool:
        path = Path(file).absolute()
        inside = (path.relative_to(root) for root in self._project if path.is_relative_to(root))
        is_own = any(not any(part.startswith(".") for part in each.parts) for each in inside)
        return not is_installed(file) and (
            is_own or file == getattr(sys.modules["__main__"], "__file__", None)
        )

    def rewrite(self, tree: ast.Module, file: str) -> None:
        with contained("noting which code runs"):
            self._log.add("blocks", [vars(each) | {"file": file} for each in insert_probes(tree, file)])

    def note_earlier_imports(self) -> None:
        """For a child that joins the run late: it can run these files without a probe firing."""
        files = (vars(each).get("__file__") for each in list(sys.modules.values()) if type(each) is type(sys))
        self._log.add("unprobed", [file for file in files if isinstance(file, str) and self.wants(file)])


class _Log:
    def __init__(self, path: str) -> None:
        self._path = path
        self._ran: set[str] = set()

    def __call__(self, key: str) -> None:
        """The probe. `torch.export` and `torch.cond` trace it, and could not trace a write."""
        if not is_dynamo_compiling() and key not in self._ran:
            self._ran.add(key)
            self.add("ran", [key])

    def add(self, kind: str, items: list[Any]) -> None:
        append_to_log(self._path, f"{json.dumps([kind, items])}\n".encode())

    def __reduce__(self) -> tuple[Any, ...]:
        """A function that is pickled by value gets a probe that does nothing, and needs no torchstray."""
        return operator.itemgetter, (0,)


@dataclass(frozen=True)
class Coverage:
    not_run: tuple[Block, ...]
    caveats: tuple[str, ...]


def read_coverage(folder: Path) -> Coverage:
    """What the processes of a run have logged so far."""
    log: dict[str, list[Any]] = {"blocks": [], "ran": [], "unprobed": []}
    for kind, items in _entries(folder / _LOG):
        log[kind] += items
    ran, unprobed = {None, *log["ran"]}, {Path(file).resolve() for file in log["unprobed"]}
    blocks = {
        Block(Location(each["file"], each["line"]), each["end_line"], each["title"])
        for each in log["blocks"]
        if each["key"] not in ran and each["after"] in ran and Path(each["file"]).resolve() not in unprobed
    }
    names = ", ".join(sorted({path.name for path in unprobed}))
    caveat = f"Code that never ran is not listed for {names}, which a child process loaded before torch."
    not_run = sorted(blocks, key=lambda block: (block.start.file, block.start.line))
    return Coverage(tuple(not_run), (caveat,) if names else ())


def _entries(log: Path) -> Iterator[Any]:
    with suppress(FileNotFoundError):
        for line in log.read_text().splitlines():
            with suppress(ValueError):  # Its writer was killed.
                yield json.loads(line)
