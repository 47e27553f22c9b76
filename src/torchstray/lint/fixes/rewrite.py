"""Building the edits of one fix, in the file's own indentation, line ends and import names."""

import ast
import re

from torchstray.lint.codebase import Span
from torchstray.lint.diagnostic import Fix
from torchstray.lint.files.source import Edit, Positioned
from torchstray.lint.flow.trace import SlotWrite
from torchstray.lint.project import File, Imported
from torchstray.lint.safety.verdict import Safety

_INDENT = re.compile(r"[ \t\f]*")
_BLANK_OR_COMMENT = re.compile(r"[ \t]*(?:#.*)?")


class NoSureEditError(Exception):
    """The code has a shape for which no edit is known to be right. The finding then has no fix."""


def require(condition: object) -> None:
    if not condition:
        raise NoSureEditError


def assignment_of(store: SlotWrite, name: str) -> tuple[ast.Attribute, ast.expr]:
    """The two sides of a store that is exactly `self.name = value`."""
    match store.statement:
        case (
            ast.Assign(targets=[target], value=value)
            | ast.AnnAssign(target=target, value=ast.expr() as value)
        ):
            if isinstance(target, ast.Attribute) and is_own_attribute(target, name):
                return target, value
    raise NoSureEditError


def is_own_attribute(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Attribute) and node.attr == name and getattr(node.value, "id", None) == "self"


class Rewrite:
    def __init__(self, file: File) -> None:
        self.file = file
        self.source = file.source
        self._edits: list[Edit] = []
        self._imports_torch = False

    def fix(self, safety: Safety) -> Fix:
        return Fix(tuple(self._edits), self.source.checksum, safety)

    def span(self, node: Positioned) -> Span:
        return Span.of(self.file, node)

    def splice(self, start: int, end: int, text: str) -> None:
        self._edits.append(
            Edit(start, end, text.replace("\n", self.source.newline) if "\r" not in text else text)
        )

    def replace(self, node: Positioned, text: str) -> None:
        self.splice(self.source.start(node), self.source.end(node), text)

    def wrap(self, node: ast.expr, before: str, after: str) -> None:
        start, end = self.source.start(node), self.source.end(node)
        if isinstance(node, ast.Tuple) and not self._is_parenthesised(node):
            before, after = f"{before}(", f"){after}"
        self.splice(start, start, before)
        self.splice(end, end, after)

    def _is_parenthesised(self, node: ast.Tuple) -> bool:
        return not node.elts or (
            self.source.start(node) < self.source.start(node.elts[0])
            and (
                self.source.end(node) > self.source.end(node.elts[-1])
                and self.source.segment(node).endswith(")")
            )
        )

    def add_argument(self, call: ast.Call, argument: str) -> None:
        given = [*call.args, *(keyword.value for keyword in call.keywords)]
        require(given and not isinstance(given[0], ast.GeneratorExp))
        last = max(map(self.source.end, given))
        # The argument's own parentheses are not part of its node.
        closing = re.compile(r"(?:\s*\))*").match(self.source.text, last, self.source.end(call) - 1)
        end = closing.end() if closing else last
        require(")" not in re.sub(r"#.*", "", self.source.text[end : self.source.end(call) - 1]))
        self.splice(end, end, f", {argument}")

    def indent_of(self, statement: ast.stmt) -> str:
        """The indentation of a statement that has its lines to itself."""
        before = self.source.text[self.source.line_start(statement.lineno) : self.source.start(statement)]
        after = self.source.text[self.source.end(statement) : self._line_end(statement)]
        require(_INDENT.fullmatch(before) and _BLANK_OR_COMMENT.fullmatch(after))
        require(
            not self.source.lines(max(statement.lineno - 1, 1), statement.lineno - 1).rstrip().endswith("\\")
        )
        return before.rpartition("\f")[2]

    def _line_end(self, statement: ast.stmt) -> int:
        return self.source.line_end(statement.end_lineno or statement.lineno)

    def insert_before(self, statement: ast.stmt, line: str) -> None:
        start = self.source.start(statement)
        self.splice(start, start, f"{line}\n{self.indent_of(statement)}")

    def insert_after(self, statement: ast.stmt, *lines: str) -> None:
        indent, end = self.indent_of(statement), self._line_end(statement)
        self.splice(end, end, "".join(f"\n{indent}{line}" for line in lines))

    def remove(self, statement: ast.stmt) -> None:
        """Remove a statement that is not alone in its block, but keep its comment."""
        self.indent_of(statement)
        rest = self.source.text[self.source.end(statement) : self._line_end(statement)]
        if rest.strip():
            self.splice(self.source.start(statement), self._line_end(statement), rest.strip())
        else:
            self.splice(self.source.line_end(statement.lineno - 1), self._line_end(statement), "")

    def add_methods(self, store: SlotWrite, *methods: str) -> None:
        """Put methods after the one that holds `store`. In their text, a tab is one level of indentation."""
        function = store.function
        if not (isinstance(function, ast.FunctionDef) and store.owner and function in store.owner.node.body):
            raise NoSureEditError
        text = "".join(f"\n\n{self._indented_like(function, method)}" for method in methods)
        self.splice(self._line_end(function), self._line_end(function), text)

    def add_method_before(self, function: ast.FunctionDef, method: str) -> None:
        """Put a method above another, and above that one's decorators and comments."""
        line = min([function.lineno, *(each.lineno for each in function.decorator_list)])
        while self.source.lines(line - 1, line - 1).lstrip().startswith("#"):
            line -= 1
        start = self.source.line_start(line)
        self.splice(start, start, f"{self._indented_like(function, method)}\n\n")

    def _indented_like(self, function: ast.FunctionDef, method: str) -> str:
        outer, inner = self.indent_of(function), self.indent_of(function.body[-1])
        require(inner.startswith(outer))
        level = inner[len(outer) :]
        return "\n".join(outer + level * line.count("\t") + line.lstrip("\t") for line in method.split("\n"))

    def spell(self, dotted: str) -> str:
        """A name of torch's as this file can write it, importing `torch` if it must."""
        spelling = spelling_of(self.file, dotted)
        if spelling is not None:
            return spelling
        imports = [node for node in self.file.tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
        require(imports and "torch" not in self.file.bindings)
        if self._imports_torch:
            return dotted
        self._imports_torch = True
        later = [node for node in imports if getattr(node, "module", None) != "__future__"]
        if later:
            self.insert_before(later[0], "import torch")
        else:
            self.insert_after(imports[-1], "import torch")
        return dotted


def spelling_of(file: File, dotted: str) -> str | None:
    """The shortest way to write `dotted` with what the file imports unconditionally."""
    spellings = []
    for name, binding in file.bindings.items():
        if not isinstance(binding, Imported) or binding.level or name not in file.sure_imports:
            continue
        if f"{dotted}.".startswith(f"{binding.dotted}."):
            spellings.append(name + dotted.removeprefix(binding.dotted))
    return min(spellings, key=len, default=None)
