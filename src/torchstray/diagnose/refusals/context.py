"""One refused call as the user's source spells it, and edits of that source."""

import ast
import copy
import textwrap
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from torchstray.analysis.scopes import UNKNOWN, Scope, is_a, node_at, node_that_made
from torchstray.analysis.source import calls_to, enclosing, is_probe, statement_at
from torchstray.analysis.spelling import device_code
from torchstray.analysis.stack import frames, is_installed
from torchstray.analysis.tracing import scope_at
from torchstray.compat.frames import Stack, is_internal
from torchstray.compat.modules import CALL_CODE
from torchstray.devices.events import RefusedCall
from torchstray.diagnose.findings import finding_at, first_line
from torchstray.report.finding import Finding, Location, Severity
from torchstray.rules import Rule, remedies
from torchstray.state.tags import location_at

_ONE_RESULT = ("loss", "pool2d", "pool3d", "vals", "valsh", "norm", "rank", "cond")
"""How the names of functions end that give one of their operator's several results."""
_NOT_TENSORS = frozenset({"size", "shape", "dim", "ndim", "numel", "item", "dtype", "device", "tolist"})


def _users_depth(stack: Stack) -> int | None:
    """Of the innermost frame of the user's own code, or failing that of a library other than torch."""
    files = [code.co_filename for code, _ in stack]
    own = (depth for depth, file in enumerate(files) if not is_installed(file))
    return next(own, next((depth for depth, file in enumerate(files) if not is_internal(file)), None))


@dataclass
class RefusalContext:
    refused: RefusedCall
    stack: Stack
    """Where it is refused, which for a backward formula is the call of `backward`."""

    @property
    def forward(self) -> Stack:
        return self.refused.forward or self.stack

    @cached_property
    def _depth(self) -> int | None:
        return _users_depth(self.forward)

    @cached_property
    def location(self) -> Location | None:
        """The user's line that made the call."""
        return None if self._depth is None else location_at(self.forward[self._depth])

    @cached_property
    def node(self) -> ast.AST | None:
        """The user's expression that made the call. None if only the call of `backward` is known."""
        is_unknown = self._depth is None or (self.refused.in_backward and self.refused.forward is None)
        return None if is_unknown else node_at(*self.forward[self._depth or 0])

    @cached_property
    def layers_between(self) -> int | None:
        """How many layers are called between the user's line and the operator. None if a library is."""
        between = [code for code, _ in self.forward[: self._depth]]
        is_torch = all(is_internal(code.co_filename) for code in between)
        return between.count(CALL_CODE) if is_torch else None

    @property
    def is_direct(self) -> bool:
        """Whether the operands of the user's expression are those of the operator."""
        return self.layers_between == 0

    @property
    def is_expected(self) -> bool:
        """Whether the call is tried on purpose, with a fallback. A `try` around a whole layer is not."""
        for site in self.stack:
            if site[0] is CALL_CODE:
                break
            if not is_internal(site[0].co_filename):
                here, error = location_at(site), type(self.refused.error).__name__
                blocks = (each.lineno for each in enclosing(here)[-2:] if isinstance(each, ast.With))
                return any(is_probe(Location(here.file, line), error) for line in (here.line, *blocks))
        return False

    @property
    def has_one_result(self) -> bool:
        """Whether the user's expression gives a tensor. A layer drops the indices that its operator gives."""
        if self.refused.results == 1:
            return True
        statement = statement_at(self.location)
        is_unpacked = isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Tuple)
        name = remedies.called_name(self.node) if isinstance(self.node, ast.Call) else ""
        return not is_unpacked and (not self.is_direct or name.endswith(_ONE_RESULT))

    @property
    def backend(self) -> str:
        return self.refused.device.type.upper()

    @property
    def subject(self) -> str:
        """The operator, for a sentence."""
        name = f"`{self.refused.operation}`"
        return f"the backward pass of {name}" if self.refused.in_backward and "backward" not in name else name

    @property
    def device(self) -> str:
        """Code for the device, which is valid on the line."""
        return device_code(self.refused.device, self.location, list(frames()))

    def finding(
        self, rule: Rule, message: str, remedy: str, at: Location | None = None, **fields: Any
    ) -> Finding:
        """It blames the line that made the call, unless `at` is given."""
        depth = _users_depth(self.stack)
        fields["detail"] = f"{self.refused.reason} {fields.get('detail', rule.explanation)}".strip()
        return finding_at(
            at or self.location,
            rule=rule,
            severity=Severity.ERROR,
            message=message,
            used_at=None if depth is None else location_at(self.stack[depth]),
            raises=first_line(self.refused.error),
            help=remedy,
            **fields,
        )

    def calls_to(self, names: Collection[str]) -> list[tuple[Location, ast.Call]]:
        """In the user's files that are running, innermost first."""
        files = dict.fromkeys(code.co_filename for code, _ in self.forward)
        return [call for file in files if not is_installed(file) for call in calls_to(names, file)]

    def encloses(self, setting: tuple[Location, ast.Call]) -> bool:
        """Whether the statement of a call, such as a `with` block, is running."""
        statement = statement_at(setting[0])
        return any(
            statement in enclosing(location_at(site))
            for site in self.forward
            if site[0].co_filename == setting[0].file
        )

    @cached_property
    def _scope(self) -> Scope | None:
        return scope_at(self.location, list(frames())) if self.location else None

    def value(self, node: ast.expr) -> Any:
        return self._scope.value(node) if self._scope else UNKNOWN

    def tensor_parts(self, is_wanted: Callable[[Tensor], bool] = lambda _: True) -> list[ast.expr]:
        """The operands of the user's expression that are such tensors, or are computed from one."""
        return [part for part in operands_of(self.node) if self._is_tensor(part, is_wanted)]

    def _is_tensor(self, part: ast.expr, is_wanted: Callable[[Tensor], bool]) -> bool:
        if (value := self.value(part)) is not UNKNOWN:
            return is_a(value, Tensor) and is_wanted(value)
        if any(is_wanted(each) and node_that_made(each) is part for each in self.refused.operands):
            return True
        match part:
            case ast.Call(layer) if is_a(self.value(layer), nn.Module):
                return any(map(is_wanted, self.refused.operands))
            case ast.Attribute(inner, name) | ast.Call(ast.Attribute(inner, name)):
                return name not in _NOT_TENSORS and self._is_tensor(inner, is_wanted)
            case ast.BinOp(left, _, right):
                return self._is_tensor(left, is_wanted) or self._is_tensor(right, is_wanted)
            case ast.Subscript(inner) | ast.UnaryOp(_, inner):
                return self._is_tensor(inner, is_wanted)
        return False

    def edited(self, changes: Mapping[ast.expr, str], then: str = "") -> str | None:
        """The statement, with code in place of some operands, and the method call `then` on the result."""
        statement = statement_at(self.location)
        if statement is None or self.node is None or not changes:
            return None
        if not isinstance(self.node, ast.expr):
            return remedies.quoted(replaced(statement, changes))
        call = replaced(self.node, changes)
        return remedies.edited(statement, self.node, remedies.then(call, then) if then else ast.unparse(call))

    def with_each(self, parts: list[ast.expr], method_call: str, then: str = "") -> str | None:
        """The statement, with a method called on each of `parts`."""
        return self.edited({part: remedies.then(part, method_call) for part in parts}, then)

    def inside(self, manager: str, statement: str | None = None) -> str:
        """The statement in a `with` block."""
        known = statement_at(self.location) if self.node else None
        body = statement or remedies.quoted(None if hasattr(known, "body") else known)
        return f"with {manager}:\n{textwrap.indent(body, '    ')}"


def replaced(node: Any, changes: Mapping[ast.expr, str]) -> Any:
    """A copy of `node`, with code in place of some of its expressions."""
    return copy.deepcopy(node, {id(part): ast.Name(code) for part, code in changes.items()})


def operands_of(node: ast.AST | None) -> Iterator[ast.expr]:
    """A method's receiver comes first. Each item of a list or tuple counts."""
    match node:
        case ast.Call(function, arguments, keywords):
            receiver = [function.value] if isinstance(function, ast.Attribute) else []
            parts = [*receiver, *arguments, *(keyword.value for keyword in keywords)]
        case ast.BinOp(left, _, right):
            parts = [left, right]
        case ast.Assign([ast.Subscript(target)], value):
            parts = [target, value]
        case _:
            parts = []
    for part in parts:
        yield from part.elts if isinstance(part, ast.List | ast.Tuple) else [part]
