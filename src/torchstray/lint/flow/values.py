"""What an expression may be. Values compare by identity, as the objects that they stand for do."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import TYPE_CHECKING

from torchstray.lint.classes import Class
from torchstray.lint.project import File, FunctionNode

if TYPE_CHECKING:
    from torchstray.lint.flow.frame import Frame
    from torchstray.lint.flow.trace import Origin, Site, Slot, SlotWrite

SOME_DIMS = 99
"""The rank of a tensor that is known only not to be 0-dim."""


class MemberKind(Enum):
    """How a module registers a value."""

    PARAMETER = auto()
    BUFFER = auto()
    CHILD = auto()


class Grad(Enum):
    """Why a tensor that is not a Parameter needs gradients."""

    ASKED = auto()
    """By `requires_grad=True`."""
    DEMOTED = auto()
    """It was computed from a Parameter that nothing registers."""
    DERIVED = auto()
    """It was computed from a registered Parameter."""


class Evidence(IntEnum):
    """Why a value is taken to be on the model's device. Weakest first."""

    GUESS = auto()
    """It came from unknown code, or from a caller that may pass anything."""
    INPUT = auto()
    """It is an untyped input of a forward pass, or a tensor given to another method."""
    PROOF = auto()
    """It is registered, was sent there, is a forward pass's tensor, or is computed from one of these."""


class Plain(Enum):
    """A value that is certainly not a tensor and holds none."""

    NUMBER = auto()
    TEXT = auto()
    ARRAY = auto()
    """From NumPy."""
    DTYPE = auto()
    SETTINGS = auto()
    SLICE = auto()


@dataclass(slots=True, eq=False)
class Const:
    """A literal. In a string, `{}` stands for a part that is computed."""

    value: object


@dataclass(slots=True, eq=False)
class Storage:
    """Memory that a tensor shares with its views."""

    role: MemberKind | None = None
    """How it is registered, if it is."""
    store: SlotWrite | None = None
    """The statement that registered it, unless torch's own code did."""
    layer: Layer | None = None
    """The layer whose weight or statistic it is."""
    written: bool = False
    """It is changed in place after the model was built."""
    optimized: bool = False
    """The code gave it to an optimizer by itself."""


@dataclass(slots=True, eq=False)
class Data:
    """A tensor, a distribution, or something unknown that may be one."""

    tensor: bool = False
    """It certainly is one. A later use may prove that of an argument."""
    on_model_device: bool = False
    """It is on the device of the model and its inputs."""
    sources: frozenset[Origin] = frozenset()
    """What it was computed from that a move leaves behind."""
    dims: int | None = None
    role: MemberKind | None = None
    grad: Grad | None = None
    storage: Storage | None = None
    view: bool = False
    """It shares `storage` with a different tensor object."""
    evidence: Evidence = Evidence.PROOF
    """For `on_model_device`."""
    made_on_cpu: bool = False
    """On some path it is made before the move, on the default device."""
    explicit_device: bool = False
    """It was put on a device that was named when it was built."""
    precise: bool = False
    """The code chose a precision for it that `half()` must not lower."""
    distribution: bool = False
    argument: bool = False
    """It is what a constructor was given, by a caller that cannot be seen."""
    optional: bool = False
    """It may be None."""
    mixed: bool = False
    """It may be a number, or registered, on another path."""
    conditional: bool = False
    """It has its `sources` on some paths only, which may never be taken."""
    explicit_cpu: bool = False
    """The code asked for it on the CPU."""
    empty: bool = False
    """It was made with no elements, or computed from a tensor that was."""
    first_input: bool = False
    """It is the first input of a forward pass, which is a tensor if it is computed with like one."""
    moved: frozenset[Origin] = frozenset()
    """The sources that a move has cleared."""


@dataclass(slots=True, eq=False)
class Device:
    remembered: Slot | None = None
    """The attribute that it was read from."""
    name: str | None = None
    beside: frozenset[Origin] = frozenset()
    """The sources of the tensor whose device it is."""
    unknown: bool = False
    """It is that of a tensor that may be anywhere."""
    optional: bool = False
    """It is an argument that is the CPU when the caller leaves it out."""


@dataclass(slots=True, eq=False)
class Symbol:
    """Something outside the project, or a builtin, by its dotted name."""

    dotted: str


@dataclass(slots=True, eq=False)
class Container:
    kind: str
    """`list`, `tuple`, `dict`, `set`, `iterator`, or `record` for a named tuple or a namespace."""
    items: list[Value] = field(default_factory=list)
    """A dict's values."""
    keys: list[Value] = field(default_factory=list)
    exact: bool = False
    """There is one item for each element, in order."""
    nodes: list[ast.expr] = field(default_factory=list)
    """The expressions that gave the items, where they are known."""
    holder: Slot | None = None
    changes: list[SlotWrite] = field(default_factory=list)
    escaped: bool = False
    """It was handed to code that may register its layers."""


@dataclass(slots=True, eq=False)
class Layer:
    """A module, seen from outside."""

    name: str
    site: Site | None = None
    """Where it was built, if that was seen."""
    cls: Class | None = None
    stateful: bool | None = None
    parts: list[Layer] = field(default_factory=list)
    """Its children, or the layers that it stands for where paths have joined."""
    whole: Layer | None = None
    """The layer that it was taken out of."""
    registered: bool = False
    """It is a descendant of the module that is being examined."""
    adopted: bool = False
    """It is a child of some other layer."""
    escaped: bool = False
    """It was handed to code that may register it."""
    optimized: bool = False
    """The code gives its parameters to an optimizer, or lists them, by itself."""
    frozen: bool = False
    moved: bool = False
    touched: bool = False
    """One of its attributes was assigned."""
    on_meta: bool = False
    sources: frozenset[Origin] = frozenset()
    """Of a tensor that it was given, such as a loss's weights."""
    holder: Slot | None = None
    called_at: Site | None = None
    extras: dict[str, Slot] = field(default_factory=dict)
    """The tensors that other code has hung on it."""


@dataclass(slots=True, eq=False)
class Instance:
    """An object of a class of the project, seen from inside."""

    cls: Class
    slots: dict[str, Slot] = field(default_factory=dict)
    initialised: Site | None = None
    """The statement that called the foreign base's `__init__`."""
    examined: bool = False
    """Its own methods have all been run, so whatever is assigned now comes from outside."""
    output: Value | None = None
    """What its `forward` returns."""
    ignored: set[str] = field(default_factory=set)
    repaired: bool = False


@dataclass(slots=True, eq=False)
class Function:
    file: File
    node: FunctionNode | ast.Lambda
    owner: Class | None = None
    receiver: Value | None = None
    closure: Frame | None = None
    defaults: dict[str, Value] = field(default_factory=dict)
    """Those of a closure, which are evaluated where it is made."""
    holder: Slot | None = None


@dataclass(slots=True, eq=False)
class Partial:
    """A callable that wraps another: `functools.partial`, `lru_cache(f)`, a layer's bound method."""

    target: Value
    positional: list[Value] = field(default_factory=list)
    named: dict[str, Value] = field(default_factory=dict)
    holder: Slot | None = None


@dataclass(slots=True, eq=False)
class Optimizer:
    layers: list[Layer]


Holder = Container | Layer | Function | Partial
"""What remembers the attribute that it is kept in, so that a use of its contents can be traced there."""
Value = Plain | Const | Data | Device | Symbol | Holder | Instance | Optimizer | Class | File

UNKNOWN = Data()
"""Shared, so nothing may be learnt about it."""
NONE = Const(None)


def guessed_input() -> Data:
    """Something unknown that came with the model's inputs, and so may be on their device."""
    return Data(on_model_device=True, evidence=Evidence.GUESS)


def is_none(value: Value) -> bool:
    return type(value) is Const and value.value is None


def is_true(value: Value | None) -> bool:
    return type(value) is Const and value.value is True


def is_false(value: Value | None) -> bool:
    return type(value) is Const and value.value is False


def is_number(value: Value) -> bool:
    return value is Plain.NUMBER or (type(value) is Const and isinstance(value.value, int | float))


def is_text(value: Value) -> bool:
    return value is Plain.TEXT or (type(value) is Const and isinstance(value.value, str))


def name_in(value: Value) -> str:
    """The attribute name that a string stands for."""
    return value.value if type(value) is Const and isinstance(value.value, str) else "{}"


def prove_tensor(value: Value) -> None:
    if type(value) is Data and value is not UNKNOWN:
        value.tensor = True
