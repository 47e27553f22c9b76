"""Parsing while the program runs."""

import ast
import gc
from typing import cast


def parse(source: str | bytes, file: str = "<unknown>", flags: int = 0) -> ast.Module:
    """Like `ast.parse`. Python 3.11 raises SystemError if a finalizer lets another parse begin meanwhile."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return cast(ast.Module, compile(source, file, "exec", flags | ast.PyCF_ONLY_AST, dont_inherit=True))
    finally:
        if was_collecting:
            gc.enable()
