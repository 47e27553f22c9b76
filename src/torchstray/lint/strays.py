"""What each module keeps without registering it. A slot has one kind, so that one cause gives one finding."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto

from torchstray.lint.flow.contents import follows_moves, is_registered, leaves
from torchstray.lint.flow.trace import Slot, SlotScope, SlotWrite, Trace
from torchstray.lint.flow.values import (
    Container,
    Data,
    Function,
    Grad,
    Instance,
    Layer,
    MemberKind,
    Partial,
    Value,
)
from torchstray.rules.names import MOVES

_MAX_HELPER_DEPTH = 3
_APPLY_BY_NAME = ("__dict__", "vars(", "setattr(", "getattr(")


class StrayKind(Enum):
    """Worst first."""

    LAYER = auto()
    DEMOTED = auto()
    TRAINABLE = auto()
    DISTRIBUTION = auto()
    DERIVED = auto()
    ALIAS = auto()
    CONSTANT = auto()
    CACHE = auto()


@dataclass
class StaticStray:
    kind: StrayKind
    slot: Slot
    """Where the value itself is, which may be in a helper object."""
    store: SlotWrite
    """The statement to blame."""
    name: str
    """From the module: `mask`, `explorer.directions`."""
    instance: Instance | None
    """The module. None for a global, a class attribute, a default or a memoised result."""
    tensors: list[Data] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)

    @property
    def owner(self) -> str:
        cls = self.store.owner or (self.instance.cls if self.instance else None)
        return cls.name if cls else ""

    @property
    def class_node(self) -> ast.stmt:
        return self.store.owner.node if self.store.owner else self.store.statement

    @property
    def path(self) -> str:
        return f"{self.owner}.{self.name}" if self.owner else self.name

    @property
    def expression(self) -> ast.expr | None:
        """The right side of the blamed statement, if it assigns to one name."""
        match self.store.statement:
            case ast.Assign(targets=[ast.Attribute() | ast.Name()], value=value) | ast.AnnAssign(value=value):
                return value
        return None

    @property
    def place(self) -> str:
        """Where it is kept, to follow "is in"."""
        value = self.store.value
        if self.slot.scope is not SlotScope.ATTRIBUTE:
            return str(self.slot.scope.value)
        if type(value) is Container:
            return f"a plain {'object' if value.kind == 'record' else value.kind}"
        kinds: dict[type, str] = {Instance: "a helper object", Function: "a closure", Partial: "a wrapper"}
        return kinds.get(type(value), "a plain attribute")

    @property
    def is_direct(self) -> bool:
        """Whether it is an attribute's own value, not something inside one."""
        return (
            self.instance is not None
            and self.slot.instance is self.instance
            and (not isinstance(self.store.value, Container | Function | Partial))
        )

    @property
    def mover(self) -> SlotWrite | None:
        """The store by which an override of `to`, `cuda` or `cpu` moves it."""
        return next((store for store in later_stores(self.slot) if store.entry in MOVES), None)

    @property
    def is_carried(self) -> bool:
        """Whether the code keeps it on the right device by itself."""
        slot = self.slot
        applier = self.instance.cls.members.get("_apply") if self.instance else None
        if applier and any(
            word in applier.owner.file.source.lines_of(applier.node) for word in _APPLY_BY_NAME
        ):
            return True
        if "_apply" in slot.readers:
            return True
        for store in later_stores(slot):
            moved = any(slot in leaf.moved for leaf in leaves(store.value) if type(leaf) is Data)
            if store.entry not in MOVES and (moved or store.guarded or store.entry == "_apply"):
                return True
        return self.instance is not None and any(
            store.before_move
            and store.entry != "__init__"
            and any(getattr(leaf, "explicit_device", False) for leaf in leaves(store.value))
            for store in slot.stores
        )


def later_stores(slot: Slot) -> list[SlotWrite]:
    """The assignments and insertions that come after a move."""
    changes = [
        change for store in slot.stores if type(store.value) is Container for change in store.value.changes
    ]
    return [store for store in (*slot.stores, *changes) if not store.before_move]


def find_strays(trace: Trace) -> list[StaticStray]:
    found: list[StaticStray] = []
    for instance in trace.instances.values():
        if "__setattr__" in instance.cls.members or instance.repaired or _is_short_lived(instance, trace):
            continue
        for slot in instance.slots.values():
            if slot.name not in instance.ignored:
                found += _strays_in(slot, slot.name.replace("{}", "*"), instance, None, _MAX_HELPER_DEPTH)
    for slot in trace.statics.values():
        if slot.readers or slot.uses:
            found += _strays_in(slot, slot.name, None, None, _MAX_HELPER_DEPTH)
    return found


def _is_short_lived(instance: Instance, trace: Trace) -> bool:
    """Whether it is built only during calls, from their own tensors, so that no move meets it."""
    built = trace.constructions.get(instance.cls, [])
    return bool(built) and all(
        not layer.registered
        and any(type(value) is Data and (value.on_model_device or value.sources) for value in given.values())
        for layer, given in built
    )


def _strays_in(
    slot: Slot, name: str, module: Instance | None, root: SlotWrite | None, depth: int
) -> Iterator[StaticStray]:
    stores = [store for store in slot.lasting() if not store.role]
    if not any(store.role for store in slot.stores):
        stores += [store for store in slot.stores if not store.before_move]
    kinds: dict[StrayKind, list[tuple[SlotWrite, Value]]] = {}
    for store in stores:
        for leaf in leaves(store.value):
            if type(leaf) is Instance and depth and not (leaf.cls.is_module or leaf.cls.has_unknown_base):
                for inner in leaf.slots.values():
                    yield from _strays_in(inner, f"{name}.{inner.name}", module, root or store, depth - 1)
            elif kind := _kind_of(leaf, store, slot):
                kinds.setdefault(kind, []).append((store, leaf))
    if kinds:
        kind = min(kinds, key=lambda each: each.value)
        # A 0-dim tensor on one path must not hide a larger one on another.
        store = min(kinds[kind], key=lambda pair: getattr(pair[1], "dims", None) == 0)[0]
        if kind is not StrayKind.CACHE:
            # Blame the statement that made it, not a later one that only moves or reshapes it.
            store = next(each for each in slot.stores if each is store or _is_same_kind(each, store))
        tensors = [leaf for _, leaf in kinds[kind] if type(leaf) is Data]
        layers = [leaf for _, leaf in kinds[kind] if type(leaf) is Layer]
        yield StaticStray(kind, slot, root or store, name, module, tensors, layers)


def _is_same_kind(earlier: SlotWrite, store: SlotWrite) -> bool:
    is_tensor = type(store.value) is Data and getattr(earlier.value, "tensor", False)
    return is_tensor and not earlier.role and not earlier.excludes(store)


def _kind_of(leaf: Value, store: SlotWrite, slot: Slot) -> StrayKind | None:
    if type(leaf) is Layer:
        return None if is_registered(leaf) else StrayKind.LAYER
    if type(leaf) is not Data or follows_moves(leaf):
        return None
    if not store.before_move or any(leaf in leaves(each.value) for each in later_stores(slot)):
        return StrayKind.CACHE if leaf.tensor or leaf.on_model_device else None
    if not leaf.tensor:
        used_as_tensor = any(use.value and use.value.tensor for use in slot.uses)
        return StrayKind.CONSTANT if leaf.argument and used_as_tensor and type(store.value) is Data else None
    if leaf.distribution:
        return StrayKind.DISTRIBUTION
    registration = leaf.storage.store if leaf.storage else None
    if leaf.argument and registration and registration.excludes(store):
        return None  # The constructor registers it if it is a tensor.
    if (
        leaf.storage
        and leaf.storage.role
        and leaf.grad is not Grad.DERIVED
        and not (registration and registration.excludes(store))
    ):
        return StrayKind.ALIAS
    if leaf.role is MemberKind.PARAMETER:
        return StrayKind.TRAINABLE if leaf.grad else StrayKind.CONSTANT
    kinds = {
        Grad.DEMOTED: StrayKind.DEMOTED,
        Grad.ASKED: StrayKind.TRAINABLE,
        Grad.DERIVED: StrayKind.DERIVED,
    }
    if leaf.grad:
        return kinds[leaf.grad]
    return None if _is_placeholder(leaf, store, slot) else StrayKind.CONSTANT


def _is_placeholder(data: Data, store: SlotWrite, slot: Slot) -> bool:
    """Whether it stands where `None` could, as TorchScript often demands: empty, or a list of dummies."""
    match getattr(store.statement, "value", None):
        case ast.BinOp(
            ast.List([ast.Call(ast.Attribute(attr="rand" | "randn" | "empty"), [ast.Constant(1)])])
        ):
            return True
    return data.empty and all(use.needs_elements for use in slot.uses if use.value)
