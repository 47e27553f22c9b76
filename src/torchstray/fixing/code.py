"""The user's source during one round of fixing: its statements, each with what the run saw there."""

import ast
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from functools import cached_property
from pathlib import Path

from torchstray.analysis.source import Function, own_nodes, spans
from torchstray.analysis.stack import is_installed
from torchstray.fixing.facts import Facts, Observation, Observations, ValueKind, position_in
from torchstray.lint.diagnostic import Diagnostic
from torchstray.lint.files.notebook import Notebook
from torchstray.lint.files.source import LINE_END, Source, UnusableFileError
from torchstray.lint.files.workspace import Workspace
from torchstray.lint.project import File, Project
from torchstray.lint.runner import Checker
from torchstray.report.finding import Location


@dataclass(frozen=True, eq=False)
class Statement:
    file: File
    node: ast.stmt
    parents: tuple[ast.AST, ...]
    """From the module down."""
    observations: Observations

    @property
    def location(self) -> Location:
        return self.file.source.locate(self.node.lineno)

    @property
    def _seen(self) -> Observation:
        return self.observations.get(self.location, Observation())

    @property
    def variables(self) -> Mapping[str, Facts]:
        return {code: frozenset(facts) for code, facts in (self._seen.variables or {}).items()}

    @cached_property
    def expressions(self) -> list[ast.expr]:
        """Its own, each before those in it. The body of a compound statement is not among them."""
        return [node for node in own_nodes(self.node) if isinstance(node, ast.expr)]

    @property
    def function(self) -> Function | None:
        return next((each for each in reversed(self.parents) if isinstance(each, Function)), None)

    @property
    def owner(self) -> ast.ClassDef | None:
        return next((each for each in reversed(self.parents) if isinstance(each, ast.ClassDef)), None)

    @cached_property
    def block(self) -> list[ast.stmt]:
        return block_with(self.node, self.parents[-1])

    def facts(self, node: ast.expr) -> Facts:
        return frozenset(self._seen.expressions.get(position_in(self.node, node), ()))

    def is_always(self, node: ast.expr, *kinds: ValueKind) -> bool:
        return is_always(self.facts(node), *kinds)

    def devices(self, node: ast.expr) -> set[str]:
        return {device for fact in self.facts(node) for device in fact.devices}

    @property
    def all_devices(self) -> set[str]:
        return {device for node in self.expressions for device in self.devices(node)}

    def text(self, node: ast.expr | ast.stmt) -> str:
        return self.file.source.segment(node)

    def sibling(self, node: ast.stmt) -> "Statement":
        return Statement(self.file, node, self.parents, self.observations)

    @property
    def following(self) -> "list[Statement]":
        """The statements of one block that see the names which this one binds."""
        if isinstance(self.node, ast.For | ast.With | ast.FunctionDef):
            body = self.node.body[1:] if _has_docstring(self.node) else self.node.body
            return [
                Statement(self.file, each, (*self.parents, self.node), self.observations) for each in body
            ]
        return list(map(self.sibling, self.block[self.block.index(self.node) + 1 :]))


def is_always(facts: Facts, *kinds: ValueKind) -> bool:
    return bool(facts) and all(fact.kind in kinds for fact in facts)


def block_with(node: ast.AST, parent: ast.AST) -> list[ast.stmt]:
    return next((child for _, child in ast.iter_fields(parent) if type(child) is list and node in child), [])


def _has_docstring(node: ast.stmt) -> bool:
    return isinstance(node, ast.FunctionDef) and ast.get_docstring(node) is not None


@dataclass
class Code:
    """The files under `roots`, with `edited` in place of what is on disk."""

    roots: Sequence[Path]
    scripts: Sequence[str]
    """Where the program starts."""
    edited: dict[str, bytes] = field(default_factory=dict)
    observations: Observations = field(default_factory=dict)

    @cached_property
    def workspace(self) -> Workspace:
        return Workspace(self.edited)

    @cached_property
    def _project(self) -> Project:
        return Project(self.workspace)

    def diagnostics(self, file: File) -> list[Diagnostic]:
        """The linter's."""
        checker = Checker([file.source.name], self.workspace)
        checker.check()
        return checker.diagnostics

    def may_edit(self, file: str) -> bool:
        """Never an installed library, nor a file outside the project, nor a download in a hidden folder."""
        path = Path(os.path.realpath(file))
        if is_installed(file) or is_installed(str(path)) or not path.is_file():
            return False
        return any(_is_part_of(root, path) for root in self.roots)

    def file(self, name: str) -> File | None:
        try:
            return self._project.load(os.path.realpath(name)) if self.may_edit(name) else None
        except UnusableFileError:
            return None

    def statements(self, file: File) -> Iterator[Statement]:
        """All of them, in order, each before those in its body."""
        pending: list[tuple[ast.AST, tuple[ast.AST, ...]]] = [(file.tree, ())]
        while pending:
            node, parents = pending.pop()
            if isinstance(node, ast.stmt):
                yield Statement(file, node, parents, self.observations)
            children = [each for each in ast.iter_child_nodes(node) if not isinstance(each, ast.expr)]
            pending += [(child, (*parents, node)) for child in reversed(children)]

    def statement_at(self, location: Location | None) -> Statement | None:
        if location is None or (file := self.file(location.file)) is None:
            return None
        line = line_in(file.source, location)
        found = [each for each in self.statements(file) if spans(each.node, line)]
        # Of several on one line, the one that mixes devices is meant.
        mixing = [each for each in found if each.node.lineno == line and len(each.all_devices) > 1]
        return next(iter(mixing or found[-1:]), None)

    def counterpart(self, location: Location | None, other: "Code") -> Location | None:
        """Where this line is in another version of the code. None for a line that is not there."""
        if location is None:
            return None
        path = os.path.realpath(location.file)
        if self.edited.get(path) == other.edited.get(path):
            return Location(path, location.line, location.cell)
        here, there = self.workspace.source(path), other.workspace.source(path)
        line = line_in(here, location) - 1
        matcher = SequenceMatcher(None, LINE_END.split(here.text), LINE_END.split(there.text), autojunk=False)
        for _, start, end, other_start, other_end in matcher.get_opcodes():
            if start <= line < end and other_start < other_end:
                text = LINE_END.split(here.text)[line]
                changed = LINE_END.split(there.text)[other_start:other_end]
                offset = line - start if end - start == len(changed) else _most_like(text, changed)
                return there.locate(other_start + offset + 1)
        return None


def _is_part_of(project: Path, file: Path) -> bool:
    """`pip install --target` leaves a `.dist-info` folder beside each package."""
    folders = [each for each in file.parents if each.is_relative_to(project) and each != project]
    return file.is_relative_to(project) and not any(
        each.name.startswith(".") or any(each.glob("*.dist-info")) for each in folders
    )


def _most_like(text: str, lines: list[str]) -> int:
    return max(range(len(lines)), key=lambda index: SequenceMatcher(None, text, lines[index]).ratio())


def line_in(source: Source, location: Location) -> int:
    """In the text of the whole file, which for a notebook is that of all its cells."""
    cells = source.cells if isinstance(source, Notebook) else []
    return location.line + next((cell.first_line - 1 for cell in cells if cell.index + 1 == location.cell), 0)
