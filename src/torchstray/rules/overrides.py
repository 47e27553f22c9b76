"""Whether an override of `to`, `cuda` or `cpu` hands over to `nn.Module`'s own move."""

import ast
from collections.abc import Iterable

from torchstray.rules.names import MOVES


def skips_super(names: Iterable[str]) -> bool:
    """Judge an override by the names that it uses, which bytecode has too."""
    return {"super", "Module", "_apply"}.isdisjoint(names)


def source_skips_super(function: ast.AST) -> bool:
    """Judge an override by its source, which also shows `Base.to(self)` and `self.to("cuda")`."""
    for node in ast.walk(function):
        match node:
            case ast.Call(ast.Attribute(ast.Name("self"), name)) if name in MOVES:
                return False
            case ast.Call(ast.Attribute(attr=name), [ast.Name("self"), *_]) if name in MOVES:
                return False
            case ast.Call(ast.Name(name) | ast.Attribute(attr=name)) if not skips_super([name]):
                return False
    return True
