"""What the names in a file stand for, following imports into other files only when a name is needed."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from torchstray.lint.files.source import Source, UnusableFileError
from torchstray.lint.files.workspace import Workspace

if TYPE_CHECKING:
    from torchstray.lint.classes import Class

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef

# These are known by what they do. Reading their source, even where it is at hand, would tell less.
_OPAQUE_PACKAGES = frozenset(
    {"torch", "numpy", "math", "typing", "functools", "collections", "copy"} | {"torchstray"}
)
# Modules whatever package they come from. Their own source is never read: it is long, and says nothing new.
FRAMEWORK_BASES = frozenset(
    {"LightningModule", "PreTrainedModel", "ModelMixin", "GradientCheckpointingLayer", "MessagePassing"}
    | {"PyroModule", "ScriptModule", "BaseFeaturesExtractor", "GenerationMixin"}
)
_MAX_IMPORT_CHAIN = 12
_MAX_STARS = 40
"""A file with more `import *` than this gathers a whole library, all of which one name would load."""


@dataclass(frozen=True, slots=True)
class Imported:
    """`dotted` is what the name stands for. `level` counts the dots of a relative import."""

    dotted: str
    level: int = 0


@dataclass(frozen=True, slots=True)
class Definition:
    """A class, function or assignment at the top of a file."""

    file: File
    node: ast.ClassDef | FunctionNode | ast.Assign | ast.AnnAssign


@dataclass(eq=False)
class File:
    project: Project
    source: Source
    tree: ast.Module
    bindings: dict[str, Imported | Definition] = field(default_factory=dict)
    stars: list[Imported] = field(default_factory=list)
    classes: dict[ast.ClassDef, Class] = field(default_factory=dict)
    imported: bool = False
    """Another file refers to it."""
    _resolved: dict[str, Resolution] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for statement in top_level(self.tree.body):
            self._bind(statement)

    def _bind(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Import() | ast.ImportFrom():
                for name, imported in imports_of(statement):
                    if name == "*":
                        self.stars.append(imported)
                    else:
                        # The last wins, and `top_level` puts a `try` after its fallbacks.
                        self.bindings[name] = imported
            case ast.ClassDef(name=name) | ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                self.bindings[name] = Definition(self, statement)
            case ast.Assign(targets=[ast.Name(id=name), *_]) | ast.AnnAssign(target=ast.Name(id=name)):
                if not isinstance(self.bindings.get(name), Imported):
                    self.bindings[name] = Definition(self, statement)

    @cached_property
    def sure_imports(self) -> set[str]:
        """The imported names that exist when the file runs, unlike those under `if TYPE_CHECKING`."""
        running = [
            node
            for node in self.tree.body
            if not (isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test))
        ]
        imports = (node for node in top_level(running) if isinstance(node, ast.Import | ast.ImportFrom))
        return {name for node in imports for name, _ in imports_of(node)}

    @cached_property
    def folder(self) -> Path:
        return Path(self.source.name).parent

    @cached_property
    def roots(self) -> list[Path]:
        """Where an absolute import may start: above the package, and above that for scripts in subfolders."""
        top = self.folder
        while (top / "__init__.py").is_file() and top.parent != top:
            top = top.parent
        above = [top, *top.parents[:3]]
        return [*above, *(folder / "src" for folder in above), *([self.folder] if top != self.folder else [])]

    def resolve(self, name: str, depth: int = 0) -> Resolution:
        """What the global `name` stands for."""
        if name not in self._resolved:
            self._resolved[name] = None  # An import cycle ends here.
            self._resolved[name] = self._find(name, depth)
        return self._resolved[name]

    def _find(self, name: str, depth: int) -> Resolution:
        binding = self.bindings.get(name)
        if isinstance(binding, Imported):
            return self.follow(binding, depth)
        if binding is not None:
            return binding
        for star in self.stars if len(self.stars) <= _MAX_STARS else ():
            origin = self.follow(star, depth)
            if isinstance(origin, File) and (found := origin.resolve(name, depth + 1)):
                return found
            if isinstance(origin, str) and origin.startswith("torch") and name[0].isupper():
                return f"{origin}.{name}"
        return None

    def follow(self, imported: Imported, depth: int = 0) -> Resolution:
        parts = imported.dotted.split(".") if imported.dotted else []
        if depth > _MAX_IMPORT_CHAIN or (not imported.level and parts[0] in _OPAQUE_PACKAGES):
            return imported.dotted
        if parts and parts[-1] in FRAMEWORK_BASES:
            return imported.dotted
        if imported.level:
            folder = self.project.folder_above(self.folder, imported.level - 1)
            if (package := self._package_of(folder)) and package[0] in _OPAQUE_PACKAGES:
                return ".".join([*package, *parts])
            starts = [folder]
        else:
            starts = [root for root in self.roots if self.project.has(root, parts[0])]
        for start in starts:
            if found := self.project.descend(start, parts, depth):
                return found
        return imported.dotted

    def _package_of(self, folder: Path) -> tuple[str, ...]:
        return folder.relative_to(self.roots[0]).parts if folder.is_relative_to(self.roots[0]) else ()

    def member(self, name: str, depth: int = 0) -> Resolution:
        """What `module.name` stands for, where this file is `module`."""
        found = self.resolve(name, depth + 1)
        if found is None and self.source.name.endswith("__init__.py"):
            return self.project.module_at(self.folder / name)
        return found


Resolution = File | Definition | str | None
"""A module or a definition of the project, the dotted name of something outside it, or nothing known."""


class Project:
    """The files that have been parsed so far."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.characters = 0
        """How much imported source is held as trees."""
        self._files: dict[str, File] = {}
        self._modules: dict[Path, File | None] = {}
        self._above: dict[tuple[Path, int], Path] = {}
        self._present: dict[tuple[Path, str], bool] = {}

    def load(self, path: str) -> File:
        if path not in self._files:
            source = self.workspace.source(path)
            self._files[path] = File(self, source, source.parse())
        return self._files[path]

    def release(self, path: str) -> None:
        """Forget a file that has been checked, unless others refer to it."""
        if path in self._files and not self._files[path].imported:
            _empty(self._files.pop(path).tree.body)

    def close(self) -> None:
        """Free the trees. No file of this project may be used afterwards."""
        for file in self._files.values():
            _empty(file.tree.body)

    def folder_above(self, folder: Path, levels: int) -> Path:
        if (folder, levels) not in self._above:
            self._above[folder, levels] = folder.joinpath(*[".."] * levels).resolve()
        return self._above[folder, levels]

    def has(self, root: Path, name: str) -> bool:
        if (root, name) not in self._present:
            self._present[root, name] = _exists(root / name) or _exists(root / f"{name}.py")
        return self._present[root, name]

    def module_at(self, stem: Path) -> File | None:
        if stem not in self._modules:
            self._modules[stem] = self._load_module(stem)
        return self._modules[stem]

    def _load_module(self, stem: Path) -> File | None:
        for path in (f"{stem}/__init__.py", f"{stem}.py"):
            try:
                file = self.load(path)
            except UnusableFileError:
                continue  # Absent, or reported when its own turn comes.
            file.imported = True
            self.characters += len(file.source.text)
            return file
        return None

    def descend(self, start: Path, parts: list[str], depth: int) -> Resolution:
        """Resolve a dotted name below a folder, parsing only the file that holds its last part."""
        parent = start.joinpath(*parts[:-1])
        if not parts:
            return self.module_at(start)
        submodule = self.module_at(parent / parts[-1]) if self.has(parent, parts[-1]) else None
        owner = None if submodule and len(parts) == 1 else self.module_at(parent)
        member = owner.resolve(parts[-1], depth + 1) if owner else None
        return member if isinstance(member, Definition) else submodule or member


def _empty(body: list[ast.stmt]) -> None:
    """Free most of a tree at once. Cycles hold its definitions, and the collector is slow to walk them."""
    for node in body:
        if isinstance(node, ast.ClassDef | FunctionNode):
            _empty(node.body)
    body.clear()


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:  # A name that is too long, or a folder that may not be searched.
        return False


def imports_of(statement: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, Imported]]:
    for alias in statement.names:
        if isinstance(statement, ast.Import):
            top = alias.name.partition(".")[0]
            yield alias.asname or top, Imported(alias.name if alias.asname else top)
        else:
            parts = [statement.module, None if alias.name == "*" else alias.name]
            yield alias.asname or alias.name, Imported(".".join(filter(None, parts)), statement.level)


def top_level(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """The statements of a body, with those under its `if`, `try` and `with` in place of them."""
    for statement in body:
        match statement:
            case ast.If():
                yield from top_level(statement.body + statement.orelse)
            case ast.Try():
                handlers = [inner for handler in statement.handlers for inner in handler.body]
                yield from top_level(handlers + statement.body + statement.orelse + statement.finalbody)
            case ast.With():
                yield from top_level(statement.body)
            case _:
                yield statement
