"""Rewrites the user's source files as Python compiles them. The files on disk are left as they are."""

import ast
import builtins
import io
import runpy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Any, Protocol

from torchstray.compat.parsing import parse
from torchstray.compat.patching import Patch, patched


class SourcePass(Protocol):
    @property
    def names(self) -> Mapping[str, object]:
        """The globals that the rewritten code refers to. Dunder names clash with none of the user's."""

    def wants(self, file: str) -> bool:
        """Asked for every file that is imported. One that no pass wants is loaded as usual."""

    def rewrite(self, tree: ast.Module, file: str) -> None:
        """Change `tree` in place, and keep its line numbers. A new node gets the position of its parent."""


_passes: list[SourcePass] = []


@contextmanager
def rewriting(source_pass: SourcePass) -> Iterator[None]:
    """Apply a pass to what is imported or given to `compile_source` meanwhile, after any earlier pass."""
    names = (Patch(builtins, *name, "Rewritten code needs it.") for name in source_pass.names.items())
    with patched([*names, *([] if _passes else _loader_patches())]):
        _passes.append(source_pass)
        try:
            yield
        finally:
            _passes.remove(source_pass)


def compile_source(source: str | bytes, file: str, flags: int = 0) -> CodeType:
    """Compile a module or a notebook's cell, through the passes that want it."""
    compile_as = partial(compile, filename=file, mode="exec", dont_inherit=True)
    if passes := _passes_for(file):
        with suppress(RecursionError):  # Python compiles deeper expressions from text than from a tree.
            tree = parse(source, file, flags)
            for each in passes:
                each.rewrite(tree, file)
            _bind(tree, [name for each in passes for name in each.names])
            return compile_as(ast.fix_missing_locations(tree), flags=flags)
    return compile_as(source, flags=flags)


def first_free_index(body: list[ast.stmt]) -> int:
    """Where a statement can be inserted: after a docstring and any import from `__future__`."""
    for index, statement in enumerate(body):
        match statement:
            case ast.Expr(ast.Constant(str())) if index == 0:
                continue
            case ast.ImportFrom("__future__"):
                continue
        return index
    return len(body)


def _passes_for(file: str) -> list[SourcePass]:
    return [each for each in _passes if each.wants(file)]


def _bind(tree: ast.Module, names: list[str]) -> None:
    """Copy the names from `builtins`, so that a function still works after the run, or pickled by value."""
    index = first_free_index(tree.body)
    tree.body[index:index] = [ast.Assign([ast.Name(n, ast.Store())], ast.Name(n, ast.Load())) for n in names]


def _loader_patches() -> Iterator[Patch]:
    get_code, get_script = SourceFileLoader.get_code, runpy._get_code_from_file  # type: ignore[attr-defined]

    def get_module_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        # A subclass may rewrite code itself, as those of typeguard and jaxtyping do.
        if type(loader) is SourceFileLoader and _passes_for(loader.path):
            return compile_source(loader.get_data(loader.path), loader.path)
        return get_code(loader, name)

    def get_script_code(*arguments: Any) -> Any:
        result = get_script(*arguments)
        code = result[0] if isinstance(result, tuple) else result  # Older Pythons give the path too.
        if not (str(arguments[-1]).endswith(".py") and _passes_for(code.co_filename)):
            return result
        with io.open_code(code.co_filename) as file:
            code = compile_source(file.read(), code.co_filename)
        return (code, *result[1:]) if isinstance(result, tuple) else code

    yield Patch(SourceFileLoader, "get_code", get_module_code, "It would read and write cached bytecode.")
    yield Patch(runpy, "_get_code_from_file", get_script_code, "A spawned child loads the script with it.")
