"""What the interpreter saw in one file. The rules read nothing else."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING

from torchstray.lint.classes import Class
from torchstray.lint.files.source import Positioned
from torchstray.lint.flow.values import Data, Function, Instance, Layer, MemberKind, Optimizer, Value
from torchstray.lint.project import File, FunctionNode

if TYPE_CHECKING:
    from torchstray.lint.flow.frame import Arguments

Branch = tuple[tuple[ast.AST, int], ...]
"""The arms of the conditions and loops around a statement, outermost first."""
_GROWERS = ("cat", "concat", "concatenate", "hstack", "vstack", "resize_", "resize_as_")


@dataclass(frozen=True, slots=True)
class Site:
    file: File
    node: Positioned


class UseKind(Enum):
    """What was done with a value that a move leaves behind."""

    MIXED = auto()
    """Computed with something on the model's device."""
    COMBINED = auto()
    """The same, by a layer or a function of torch that may accept it."""
    INDEXED = auto()
    """Indexed with something on the model's device."""
    SHARED = auto()
    """Given to a collective of the default process group."""
    PASSED = auto()
    """Given to unknown code, together with something on the model's device."""
    RETURNED = auto()
    STORED = auto()
    """Assigned to a buffer, which takes the buffer off its device."""
    MOVED = auto()
    DROPPED = auto()
    """Moved, with the result thrown away."""
    WRITTEN = auto()
    """Changed in place."""
    FILLED_FROM_DEVICE = auto()
    """Given elements that the code has brought to the CPU for it."""
    NEEDS_CPU = auto()
    """Used in a way that needs it on the CPU, or that brings it back there."""
    UPCAST = auto()
    PROBED = auto()
    """Tested with `hasattr`, or deleted."""


@dataclass(frozen=True, slots=True)
class Use:
    kind: UseKind
    site: Site
    entry: str
    """The method that was called from outside."""
    value: Data | None = None
    partner: Data | None = None
    branch: Branch = ()

    @property
    def needs_elements(self) -> bool:
        """Whether an empty tensor would fail here on the CPU too, so that something must have replaced it."""
        match self.site.node:
            case ast.Call(ast.Attribute(attr=name) | ast.Name(name)) if name in _GROWERS:
                return False
        return self.value is not None and self.value.empty


@dataclass(slots=True, eq=False)
class SlotWrite:
    """One assignment or registration, or one insertion into a container."""

    file: File
    statement: ast.stmt
    value: Value
    before_move: bool
    entry: str = ""
    branch: Branch = ()
    function: FunctionNode | ast.Lambda | None = None
    owner: Class | None = None
    """The class in whose body the statement is."""
    role: MemberKind | None = None
    name_node: ast.expr | None = None
    """The name given to `register_buffer` or `setattr`."""
    persistent: bool = True
    ready: bool = True
    """`Module.__init__` has run."""
    guarded: bool = False
    """Devices were compared before it, or it is keyed by one."""

    @property
    def site(self) -> Site:
        return Site(self.file, self.statement)

    def excludes(self, other: SlotWrite) -> bool:
        return exclusive(self.branch, other.branch)

    def rules_out(self, use: Use) -> bool:
        """Whether they are in opposite arms of tests of one option, such as `causal` and `self.causal`."""
        chosen = dict(_options(self.branch))
        return any(chosen.get(name, arm) != arm for name, arm in _options(use.branch)) if chosen else False

    def encloses(self, other: SlotWrite) -> bool:
        """Whether this one runs whenever the other does."""
        return other.branch[: len(self.branch)] == self.branch


def exclusive(first: Branch, second: Branch) -> bool:
    """Whether the two are in different arms of one condition."""
    return any(a[0] is b[0] and a[1] != b[1] for a, b in zip(first, second, strict=False))


def _options(branch: Branch) -> Iterator[tuple[str, int]]:
    for node, arm in branch:
        match node:
            case ast.If(ast.Name(name) | ast.Attribute(ast.Name("self"), name)):
                yield name, arm


class SlotScope(Enum):
    """Where a slot is, in the words of a message."""

    ATTRIBUTE = "an attribute"
    CLASS = "a class attribute"
    GLOBAL = "a global"
    DEFAULT = "a default argument"
    HOOK = "a hook"
    EXTRA = "an attribute added to a layer"
    MEMO = "a memoised result"


@dataclass(slots=True, eq=False)
class Slot:
    """A place that keeps a value from one call to the next."""

    name: str
    scope: SlotScope
    instance: Instance | None = None
    stores: list[SlotWrite] = field(default_factory=list)
    uses: list[Use] = field(default_factory=list)
    readers: set[str] = field(default_factory=set)
    """The entries that read it after it was built."""
    early_readers: set[ast.AST | None] = field(default_factory=set)
    """The functions that read it while the object was built."""
    methods: set[str] = field(default_factory=set)
    """Those called on a container that it holds."""
    called_at: Site | None = None
    """Where a layer that it holds was first called."""

    def lasting(self) -> list[SlotWrite]:
        """The stores of construction that no later one is sure to replace."""
        built = [store for store in self.stores if store.before_move]
        if len(built) < 2:
            return built
        return [
            store
            for index, store in enumerate(built)
            if not any(later.encloses(store) and later.entry == store.entry for later in built[index + 1 :])
        ]

    def did(self, *kinds: UseKind) -> list[Use]:
        return [use for use in self.uses if use.kind in kinds]


@dataclass(slots=True, eq=False)
class Factory:
    """A call that made a tensor on the default device after the model was built."""

    file: File
    node: ast.Call
    name: str
    dims: int | None
    takes_device: bool
    neighbours: list[tuple[str, Data]]
    """Expressions in scope that may give the right device, best first."""
    empty: bool = False
    uses: list[Use] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class RememberedDevice:
    """The tensors that were sent to the device that one attribute remembers."""

    slot: Slot
    uses: list[Use] = field(default_factory=list)


Origin = Slot | Factory | RememberedDevice


@dataclass(frozen=True, slots=True)
class DroppedMove:
    site: Site
    call: ast.Call
    receiver: Data
    scope: ast.AST
    """The innermost loop or function around it, or the file."""
    casts: bool
    local: bool
    """The receiver is a variable of the function itself, so that assigning it hides no other."""


@dataclass(frozen=True, slots=True)
class Tie:
    """A new registered tensor that shares the storage of an older one."""

    site: Site
    original: Data
    receiver: Value | None
    """The object whose method made it."""
    copy: Layer | Slot | None


@dataclass(frozen=True, slots=True)
class Step:
    """Something that a program did to a model or an optimizer from outside."""

    subject: Layer | Optimizer
    verb: str
    """A method's name, or `call`, `cast`, `replace`, `inspect`, `optimize` or `assign`."""
    site: Site
    branch: Branch


@dataclass(eq=False)
class Trace:
    file: File
    instances: dict[Class, Instance] = field(default_factory=dict)
    statics: dict[ast.AST, Slot] = field(default_factory=dict)
    """Globals, class attributes, defaults and memoised results, by the node that defines them."""
    factories: dict[ast.Call, Factory] = field(default_factory=dict)
    remembered_devices: dict[Slot, RememberedDevice] = field(default_factory=dict)
    constructions: defaultdict[Class, list[tuple[Layer, Arguments]]] = field(
        default_factory=lambda: defaultdict(list)
    )
    consumed: set[Class] = field(default_factory=set)
    """The classes whose output was followed into a parent."""
    called_by_constructors: set[str] = field(default_factory=set)
    """The methods that a constructor calls on a child, which has not been moved then."""
    late_layers: list[Layer] = field(default_factory=list)
    """Built during a forward pass."""
    self_trained: set[ast.AST] = field(default_factory=set)
    """The functions of a forward pass that goes on to build its own optimizer."""
    dropped_moves: list[DroppedMove] = field(default_factory=list)
    ties: list[Tie] = field(default_factory=list)
    hooks: list[Function] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    layer_inputs: set[Data] = field(default_factory=set)
    """What a program gives to a model that it has moved."""
    moved_after_call: set[Class] = field(default_factory=set)
    """The classes of which a program calls an object, moves it, and calls it again."""
    moved_to_cpu: set[Class] = field(default_factory=set)
    """Those of which it moves an object to the CPU, and then calls it."""
    distributions: dict[ast.Call, Arguments] = field(default_factory=dict)
