"""Stepping into the import system."""

import ast
import linecache
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import FrameType
from typing import Any

from torchstray.compat.parsing import parse
from torchstray.library_folders import is_in_library_folder

_GO_BETWEENS = ("torchstray", "importlib", "_frozen_importlib", "_frozen_importlib_external")
_CATCH_IMPORT_ERRORS = {"ImportError", "ModuleNotFoundError", "Exception", "BaseException"}


@contextmanager
def asked_first(finder: Any) -> Iterator[None]:
    """Not a `Patch`: putting the old list back would drop the finders that the program has added since."""
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        if finder in (sys.meta_path or ()):  # It is None while Python shuts down.
            sys.meta_path.remove(finder)


def import_compiler() -> None:
    """Spend now the seconds that the first optimizer would, so that each fork need not."""
    import_module("torch._dynamo")


def is_compiler_imported() -> bool:
    return "torch._dynamo" in sys.modules


def is_being_imported() -> bool:
    """For a finder's `find_spec` to call: whether an import is asking, and not `importlib.util.find_spec`.

    A finder gets the same arguments from both, by way of `_find_spec`. Only that function's caller differs.
    """
    return sys._getframe(3).f_code.co_name == "_find_and_load_unlocked"


def importing_package() -> str | None:
    """The top package of the code whose import, or search for a module, is running."""
    return next(map(_package_of, _importers()), None)


def import_is_optional() -> bool:
    """Whether the library or the project whose import is running would catch its failure, and go on."""
    importers = list(_importers())
    for frame in importers:
        if _library_of(frame) != _library_of(importers[0]):
            return False
        if _catches_import_error(frame):
            return True
        if frame.f_code.co_name != "<module>":  # A `try` around a function is there for other reasons.
            return False
    return False


def _importers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if _package_of(frame) not in _GO_BETWEENS:
            yield frame
        frame = frame.f_back


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _library_of(frame: FrameType) -> str | None:
    return _package_of(frame) if is_in_library_folder(frame.f_code.co_filename) else None


def _catches_import_error(frame: FrameType) -> bool:
    try:
        tree = parse("".join(linecache.getlines(frame.f_code.co_filename)))
    except (SyntaxError, ValueError):
        return False
    return any(
        _goes_on_without(node) and node.body[0].lineno <= frame.f_lineno <= (node.body[-1].end_lineno or 0)
        for node in ast.walk(tree)
        if isinstance(node, ast.Try | ast.With) and node.lineno >= frame.f_code.co_firstlineno
    )


def _goes_on_without(block: ast.Try | ast.With) -> bool:
    """Whether it swallows an ImportError, and does not just raise one with better words."""
    if isinstance(block, ast.With):
        return any("suppress" in ast.unparse(item) and _names_import_error(item) for item in block.items)
    return any(
        (each.type is None or _names_import_error(each.type)) and not isinstance(each.body[-1], ast.Raise)
        for each in block.handlers
    )


def _names_import_error(node: ast.AST) -> bool:
    return any(isinstance(each, ast.Name) and each.id in _CATCH_IMPORT_ERRORS for each in ast.walk(node))
