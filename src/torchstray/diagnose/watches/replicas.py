"""Attributes that `forward` assigns in a DataParallel replica, which is thrown away after the call.

Losing a cache or a scratch value does no harm. So a write is a finding only if the new value follows from
the old one, or if the program later looks for it on the model.
"""

import ast
import re
import weakref
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field
from types import FrameType

from torch import Tensor, nn

from torchstray.analysis.scopes import node_at
from torchstray.analysis.source import (
    calls_in,
    enclosing,
    first_assignment,
    function_at,
    own_nodes,
    statement_at,
)
from torchstray.analysis.stack import Phase, current_phase, is_installed, location_of
from torchstray.compat.frames import Site
from torchstray.compat.modules import own_buffers
from torchstray.compat.patching import patched
from torchstray.compat.replicas import attribute_patches
from torchstray.diagnose.containment import contained
from torchstray.diagnose.dispatch import Watch
from torchstray.diagnose.findings import FindingSet, finding_at, format_location
from torchstray.report.finding import Finding, Location, Severity
from torchstray.rules import Rule
from torchstray.rules.names import TENSOR_MOVES
from torchstray.rules.remedies import called_name
from torchstray.state.tags import location_at

_METADATA = frozenset({"device", "dtype", "shape", "size", "ndim", "dim"})


@dataclass
class _Replica:
    original: weakref.ref[nn.Module]
    alive: weakref.ref[nn.Module]
    reads: defaultdict[str, set[Site]] = field(default_factory=lambda: defaultdict(set))
    """Of the values that it was given by the original."""
    assigned: set[str] = field(default_factory=set)
    writes: dict[str, Location] = field(default_factory=dict)
    """The assignments that changed a value."""
    reported: set[str] = field(default_factory=set)
    fills_cache: bool = False


class ReplicaWatch(Watch):
    def __init__(self, finding_set: FindingSet) -> None:
        self._finding_set = finding_set
        self._replicas: dict[int, _Replica] = {}
        self._lost: dict[tuple[int, str], _Replica] = {}
        """By the original's id and the attribute: the last replica that assigned it."""
        self._patches: ExitStack | None = None

    def on_replicate(self, module: nn.Module, replica: nn.Module) -> None:
        key = id(replica)
        alive = weakref.ref(replica, lambda _: self._replicas.pop(key, None))
        self._replicas[key] = _Replica(weakref.ref(module), alive)
        if self._patches is None:  # Other programs do not pay for them.
            self._patches = ExitStack()
            self._patches.enter_context(patched(attribute_patches(self._on_read, self._on_write)))

    def close(self) -> None:
        if self._patches:
            self._patches.close()

    def _on_read(self, module: nn.Module, name: str, frame: FrameType) -> None:
        if is_installed(frame.f_code.co_filename):
            return
        if replica := self._replicas.get(id(module)):
            if name not in replica.assigned:
                replica.reads[name].add((frame.f_code, frame.f_lasti))
        elif (writer := self._lost.get((id(module), name))) and writer.original() is module:
            with contained("following a replica's attributes"):
                phase = current_phase()  # A method may test a cache, and fill it itself.
                is_needed = phase is Phase.OUTSIDE or (phase is Phase.METHOD and not writer.fills_cache)
                if is_needed and name not in writer.reported:
                    self._finding_set.extend([_never_arrives(name, writer.writes[name], location_of(frame))])

    def _on_write(self, module: nn.Module, name: str, value: object, frame: FrameType) -> None:
        replica = self._replicas.get(id(module))
        if replica is None:
            self._lost.pop((id(module), name), None)
        elif not is_installed(frame.f_code.co_filename):
            replica.assigned.add(name)
            with contained("following a replica's attributes"):
                old = own_buffers(module).get(name, vars(module).get(name))
                if old is not value and not _only_moves(statement_at(location_of(frame)), name):
                    self._judge(replica, module, name, value, location_of(frame))

    def _judge(self, replica: _Replica, module: nn.Module, name: str, value: object, at: Location) -> None:
        replica.writes[name] = at
        self._lost[id(replica.original()), name] = replica
        reads = replica.reads.pop(name, set())
        if reads and _is_state(name, value, reads, at):
            replica.reported.add(name)
            self._finding_set.extend([_starts_afresh(module, name, value, at)])
        elif reads:
            replica.fills_cache = True


def _only_moves(statement: ast.stmt | None, name: str) -> bool:
    """As `self.table = self.table.to(x.device)`, which the next replica does again."""
    match statement:
        case ast.Assign(value=ast.Call(ast.Attribute(ast.Attribute(attr=source), method))):
            return source == name and method in TENSOR_MOVES
    return False


def _is_state(name: str, value: object, reads: set[Site], at: Location) -> bool:
    """Whether an attribute that a call reads and then assigns is meant for the next call, and is no cache."""
    if isinstance(value, bool):
        return _guards_a_change(at)
    if any(_accumulates(each, name) for each in ast.walk(function_at(at) or ast.Pass())):
        return True
    tests = (each.test for each in enclosing(at) if isinstance(each, ast.If))
    is_refill = any(name.strip("_") in re.split(r"\W+_*", ast.unparse(test)) for test in tests)
    return not is_refill and any(map(_uses_value, reads))


def _accumulates(node: ast.AST, name: str) -> bool:
    """Whether it assigns the attribute a sum or a product of itself."""
    match node:
        case ast.AugAssign(ast.Attribute(attr=target)):
            return target == name
        case ast.Assign([ast.Attribute(attr=target)], value) if target == name:
            sums = (each for each in ast.walk(value) if isinstance(each, ast.BinOp))
            return any(
                getattr(side, "attr", None) == name for each in sums for side in (each.left, each.right)
            )
    return False


def _uses_value(read: Site) -> bool:
    """False if the attribute is only tested or measured, as a cache is."""
    node, statement = node_at(*read), statement_at(location_at(read))
    if node is None or statement is None or isinstance(statement, ast.If | ast.Assert):
        return False
    return not any(
        (isinstance(each, ast.Attribute) and each.value is node and each.attr in _METADATA)
        or (isinstance(each, ast.Compare) and node in (each.left, *each.comparators))
        or (isinstance(each, ast.Call) and (each.func is node or called_name(each) == "hasattr"))
        for each in own_nodes(statement)
    )


def _guards_a_change(flag: Location) -> bool:
    """Whether the branch that sets a flag also writes into a tensor, as a one-time initialisation does."""
    branch = next((each for each in reversed(enclosing(flag)) if isinstance(each, ast.If)), None)
    statements = [each for each in ast.walk(branch) if isinstance(each, ast.stmt)] if branch else []
    return any(called_name(call).endswith("_") for each in statements for call in calls_in(each))


def _starts_afresh(module: nn.Module, name: str, value: object, at: Location) -> Finding:
    statement = statement_at(at)
    declared = first_assignment(rf"self\.{name}", at.file)
    steps, blamed = [], at
    if name not in own_buffers(module):
        first = statement_at(declared) if declared != at else None
        start = first.value if isinstance(first, ast.Assign) else None
        initial = ast.unparse(start) if start else "initial_value"
        is_number = isinstance(start, ast.Constant) and start.value is not None
        tensor = (
            f"torch.tensor({initial})" if is_number else "initial_value" if initial == "None" else initial
        )
        steps.append(f'self.register_buffer("{name}", {tensor}, persistent=False)')
        if start and isinstance(statement, ast.AugAssign):
            blamed = declared or at
        else:
            steps[0] += (
                f"  # in __init__{f', in place of line {declared.line}' if start and declared else ''}"
            )
    if isinstance(statement, ast.Assign):
        new = ast.unparse(statement.value) if isinstance(statement.targets[0], ast.Attribute) else "new_value"
        is_tensor = isinstance(value, Tensor)
        steps.append(f"self.{name}.data.copy_({new})" if is_tensor else f"self.{name}.fill_({new})")
    return finding_at(
        blamed,
        rule=Rule.REPLICA_WRITE,
        severity=Severity.ERROR,
        message=f"`{name}` is updated in a DataParallel replica, so each call starts from the old value",
        path=name,
        used_at=at,
        help="\n".join(steps),
    )


def _never_arrives(name: str, at: Location, read: Location) -> Finding:
    return finding_at(
        at,
        rule=Rule.REPLICA_WRITE,
        severity=Severity.ERROR,
        message=f"`{name}` is assigned in a DataParallel replica, so the model itself never gets it",
        path=name,
        used_at=read,
        help=f"return output, self.{name}  # from forward, and use that at {format_location(read)}",
    )
