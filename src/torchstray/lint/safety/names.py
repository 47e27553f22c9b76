"""The names of attributes, of which the source may show only a part."""

import ast
from dataclasses import dataclass


@dataclass(frozen=True)
class NamePattern:
    """`f"tap{index}"` has the prefix `tap` and no suffix. A name that is written out has only a prefix."""

    prefix: str
    suffix: str | None = None

    @classmethod
    def of(cls, node: ast.expr) -> "NamePattern":
        match node:
            case ast.Constant(str(name)):
                return cls(name)
            case ast.JoinedStr([first, *_] as parts):
                return cls(cls.of(first).prefix, cls.of(parts[-1])._ending)
            case ast.BinOp(left, ast.Add(), right):
                return cls(cls.of(left).prefix, cls.of(right)._ending)
            case ast.BinOp(ast.Constant(str(text)), ast.Mod()):
                return cls(text.partition("%")[0], "")
            case ast.Call(ast.Attribute(ast.Constant(str(text)), "format")):
                return cls(text.partition("{")[0], text.rpartition("}")[2])
        return cls("", "")

    @property
    def _ending(self) -> str:
        return self.prefix if self.suffix is None else self.suffix

    def may_be(self, other: "NamePattern") -> bool:
        if self.suffix is None and other.suffix is None:
            return self == other
        if self.suffix is None:
            return self.prefix.startswith(other.prefix) and self.prefix.endswith(other._ending)
        if other.suffix is None:
            return other.may_be(self)
        starts = self.prefix.startswith(other.prefix) or other.prefix.startswith(self.prefix)
        return starts and (self.suffix.endswith(other.suffix) or other.suffix.endswith(self.suffix))
