"""The state of the interpreter: one `Run` for each call from outside, one `Frame` for each function in it."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field

from torchstray.lint.classes import Class
from torchstray.lint.files.source import Positioned
from torchstray.lint.flow.trace import Branch, Site, Slot, SlotWrite, Trace, Use, UseKind
from torchstray.lint.flow.values import UNKNOWN, Data, Value
from torchstray.lint.project import File, FunctionNode


@dataclass(slots=True)
class Arguments:
    node: ast.Call | None = None
    positional: list[Value] = field(default_factory=list)
    named: dict[str, Value] = field(default_factory=dict)
    open: bool = False
    """There is a `*` or `**` whose contents are unknown."""

    def get(self, index: int, name: str = "") -> Value:
        return self.positional[index] if index < len(self.positional) else self.named.get(name, UNKNOWN)

    def values(self) -> list[Value]:
        return [*self.positional, *self.named.values()] if self.named else self.positional


@dataclass(slots=True, eq=False)
class Run:
    trace: Trace
    entry: str
    before_move: bool
    """The model has not been moved yet: this is a constructor, a global's definition or a script."""
    branch: Branch = ()
    fresh: dict[Slot, Value] = field(default_factory=dict)
    """What this run has certainly assigned, so that a read cannot see an earlier call's value."""
    stack: list[ast.AST] = field(default_factory=list)
    visited: set[ast.AST] = field(default_factory=set)
    calls_left: int = 150
    """Bounds the time that one entry can take, whatever its call graph."""
    has_moved: bool = False
    """This program has moved a model."""
    compared_devices: bool = False
    no_grad: bool = False
    default_device: str | None = None
    """Set inside `with torch.device(...)`."""
    expects_errors: bool = False


@dataclass(slots=True, eq=False)
class Frame:
    run: Run
    file: File
    statement: ast.stmt
    function: FunctionNode | ast.Lambda | None = None
    owner: Class | None = None
    receiver: Value | None = None
    names: dict[str, Value] = field(default_factory=dict)
    closure: Frame | None = None
    holder: Slot | None = None
    """Where the function that this frame runs is kept."""
    results: list[Value] = field(default_factory=list)
    loop: ast.AST | None = None

    def site(self, node: Positioned | None = None) -> Site:
        return Site(self.file, node or self.statement)

    def store(self, value: Value) -> SlotWrite:
        run = self.run
        store = SlotWrite(
            self.file, self.statement, value, run.before_move, run.entry, run.branch, self.function
        )
        store.owner, store.guarded = self.owner, run.compared_devices
        return store

    def record(
        self, kind: UseKind, value: Data, node: Positioned | None, partner: Data | None = None
    ) -> None:
        """Note a use on everything that `value` came from."""
        if kind is UseKind.WRITTEN and value.storage and not self.run.before_move:
            value.storage.written = True
        if value.sources:
            use = Use(kind, self.site(node), self.run.entry, value, partner, self.run.branch)
            for origin in value.sources:
                origin.uses.append(use)
