"""The source of a whole project, searched as text and parsed only where a search looks."""

import ast
import os
import re
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from torchstray.lint.files.discovery import SOURCE_SUFFIXES
from torchstray.lint.files.source import LINE_END, Positioned, UnusableFileError
from torchstray.lint.project import File, Project
from torchstray.lint.safety.verdict import NotShownError

_Node = TypeVar("_Node", bound=ast.AST)
_Result = TypeVar("_Result")

_MAX_FILES_TO_PARSE = 100
"""For one search. A name that is more common than this is not followed."""
_MAX_QUOTED = 50
_DOCS_AND_SETTINGS = (".md", ".rst", ".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".gin", ".sh")
_MAX_SETTINGS_BYTES = 200_000
"""A larger file holds data."""


@dataclass(frozen=True)
class Span:
    """Where a node is, in a form that outlives its tree."""

    path: str
    start: tuple[int, int]
    end: tuple[int | None, int | None]

    @classmethod
    def of(cls, file: File, node: Positioned) -> "Span":
        return cls(file.source.name, (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset))


class Codebase:
    """Finds nodes. It knows the parent of each that it gives out, and of all else in the same statement."""

    def __init__(
        self, project: Project, paths: Callable[[tuple[str, ...]], Sequence[str]], root: Path
    ) -> None:
        """`paths` gives the project's files that have one of some suffixes."""
        self._project, self._paths, self._root = project, paths, root
        self._parents: dict[ast.AST, ast.AST] = {}
        self._files: dict[ast.AST, File] = {}
        self._results: dict[Hashable, Any] = {}

    @classmethod
    def of_one(cls, file: File) -> "Codebase":
        return cls(file.project, lambda _: [file.source.name], file.folder)

    @property
    def characters(self) -> int:
        """How much source is held as trees."""
        return self._project.characters + sum(len(file.source.text) for file in self._files.values())

    def once(self, key: Hashable, compute: Callable[[], _Result]) -> _Result:
        """The result of `compute`, or its `NotShownError`, kept for the next proof that needs it."""
        if key not in self._results:
            try:
                self._results[key] = compute()
            except NotShownError as error:
                self._results[key] = error
        result: _Result = self._results[key]
        if isinstance(result, NotShownError):
            raise NotShownError(*result.args)
        return result

    @cached_property
    def _texts(self) -> dict[str, str]:
        texts = {}
        for path in self._paths(SOURCE_SUFFIXES):
            try:
                source = self._project.workspace.source(path)
            except UnusableFileError:
                continue  # Python cannot read it either.
            texts[path] = source.text + source.unread
        return texts

    def search(self, word: str, pattern: str = "") -> list[str]:
        """The files whose text has `word`, and matches `pattern`, by default that word as a whole."""
        regex = re.compile(pattern or rf"{word}\b(?<!\w{word})")
        return self.once(
            (word, pattern),
            lambda: [path for path, text in self._texts.items() if word in text and regex.search(text)],
        )

    @cached_property
    def _docs_and_settings(self) -> list[str]:
        texts = []
        for path in map(Path, self._paths(_DOCS_AND_SETTINGS)):
            with suppress(OSError):
                if path.is_file() and path.stat().st_size <= _MAX_SETTINGS_BYTES:
                    texts.append(path.read_text(errors="replace"))
        return texts

    def is_in_docs_or_settings(self, text: str) -> bool:
        return any(text in each for each in self._docs_and_settings)

    def load(self, paths: Sequence[str], word: str) -> Iterator[File]:
        """Parse the files that a search for `word` gave."""
        if len(paths) > _MAX_FILES_TO_PARSE:
            raise NotShownError(f"`{word}` is in {len(paths)} files, too many to follow")
        for path in paths:
            try:
                yield self._project.load(path)
            except UnusableFileError:
                raise NotShownError(f"{self.name_of(path)} mentions `{word}`, and cannot be parsed") from None

    def mentions(self, word: str, file: File) -> list[ast.AST]:
        """The variables, attributes, parameters, imports and definitions in `file` that have this name."""
        return self.once((word, file), lambda: self._mentions(word, file))

    def _mentions(self, word: str, file: File) -> list[ast.AST]:
        regex, text = re.compile(rf"{word}\b(?<!\w{word})"), file.source.text
        if regex.search(file.source.unread):
            raise NotShownError(
                f"{self.name_of(file.source.name)} mentions `{word}` in code that is not read"
            )
        lines, line, done = [], 1, 0
        for match in regex.finditer(text):
            line += len(LINE_END.findall(text, done, match.start()))
            lines.append(line)
            done = match.start()
        return [node for node in self._on_lines(file, lines) if word in _names_of(node)]

    def node_at(self, span: Span, kind: type[_Node]) -> _Node:
        file = self._project.load(span.path)
        for node in self._on_lines(file, [span.start[0]]):
            is_there = isinstance(node, Positioned) and Span.of(file, node) == span
            if is_there and isinstance(node, kind):
                return node
        raise NotShownError("the file changed while it was checked")

    def adopt(self, file: File, node: Positioned) -> None:
        """Learn the ancestors of a node that was found in another way."""
        if node not in self._parents:
            self._on_lines(file, [node.lineno])

    def _on_lines(self, file: File, lines: list[int]) -> list[ast.AST]:
        self._files[file.tree] = file
        return self.walk(file.tree, lambda node: _touches(node, lines))

    def walk(self, top: ast.AST, wanted: Callable[[ast.AST], bool] = lambda _: True) -> list[ast.AST]:
        """`top` and the nodes below it, without each branch that is not wanted."""
        nodes, todo = [], [top]
        while todo:
            nodes.append(node := todo.pop())
            children = [child for child in ast.iter_child_nodes(node) if wanted(child)]
            self._parents.update(dict.fromkeys(children, node))
            todo += reversed(children)
        return nodes

    def parent(self, node: ast.AST) -> ast.AST:
        return self._parents[node]

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node not in self._files:
            node = self.parent(node)
            yield node

    def file_of(self, node: ast.AST) -> File:
        return self._files[[node, *self.ancestors(node)][-1]]

    def name_of(self, path: str) -> str:
        return os.path.relpath(path, self._root) if Path(path).is_relative_to(self._root) else path

    def doubt(self, node: ast.AST, what: str) -> NotShownError:
        """The end of a proof at `node`: "`model.half()` (train.py:9)", and then `what`."""
        node = next(each for each in (node, *self.ancestors(node)) if hasattr(each, "lineno"))
        place = self.file_of(node).source.locate(getattr(node, "lineno", 1))
        cell = f"cell {place.cell}:" if place.cell else ""
        text = getattr(node, "name", None) or ast.unparse(node).partition("\n")[0]
        text = text if len(text) <= _MAX_QUOTED else f"{text[: _MAX_QUOTED - 3]}..."
        return NotShownError(f"`{text}` ({self.name_of(place.file)}:{cell}{place.line}) {what}")


def _names_of(node: ast.AST) -> Sequence[str | None]:
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.arg(arg=name):
            return [name]
        case ast.alias():
            return [*node.name.split("."), node.asname]
        case ast.Global() | ast.Nonlocal():
            return node.names
    return [getattr(node, "name", None)]


def _touches(node: ast.AST, lines: list[int]) -> bool:
    if not isinstance(node, ast.stmt):
        return True
    first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
    index = bisect_left(lines, first)
    return index < len(lines) and lines[index] <= (node.end_lineno or first)
