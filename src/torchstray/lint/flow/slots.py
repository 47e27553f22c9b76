"""Reading and writing the attributes of an object whose class is known."""

import ast
import re
from dataclasses import replace

from torchstray.lint.classes import Member, decorators_of
from torchstray.lint.flow import calls, factories, scopes
from torchstray.lint.flow import torch_names as names
from torchstray.lint.flow.contents import read_from, register, unset
from torchstray.lint.flow.frame import Arguments, Frame
from torchstray.lint.flow.joins import join_all
from torchstray.lint.flow.trace import Slot, SlotScope, SlotWrite, Use, UseKind
from torchstray.lint.flow.values import (
    SOME_DIMS,
    UNKNOWN,
    Container,
    Data,
    Device,
    Function,
    Grad,
    Holder,
    Instance,
    Layer,
    MemberKind,
    Plain,
    Storage,
    Value,
    is_none,
)
from torchstray.rules.names import FORWARD_PASSES, TENSOR_UPLOADS

_PROPERTIES = frozenset({"property", "cached_property", "lazy_property"})


def slot_of(instance: Instance, name: str) -> Slot:
    if name not in instance.slots:
        instance.slots[name] = Slot(name, SlotScope.ATTRIBUTE, instance)
    return instance.slots[name]


def has(instance: Instance, name: str) -> bool:
    """Whether the project's own code defines or assigns `name`."""
    return name in instance.cls.members or (name in instance.slots and bool(instance.slots[name].stores))


def _matching(instance: Instance, name: str) -> list[Slot]:
    """The slots with computed names, such as `tap{}`, that `name` may be."""
    return [
        slot
        for pattern, slot in instance.slots.items()
        if "{}" in pattern and slot.stores and re.fullmatch(re.escape(pattern).replace(r"\{\}", ".+"), name)
    ]


def read(instance: Instance, name: str, frame: Frame) -> Value:
    if name == "__class__":
        return instance.cls
    slot = instance.slots.get(name)
    if slot is None or not slot.stores:
        member = instance.cls.members.get(name)
        if member is not None:
            value = read_member(member, instance, frame)
            if not is_none(value):
                return value
        elif (inherited := _foreign_attribute(instance, name, frame)) is not None:
            return inherited
        slot = next((each for each in _matching(instance, name) if each.name != "{}"), None)
        slot = slot or slot_of(instance, name)
    if frame.run.before_move:
        slot.early_readers.add(frame.function)
        if frame.run.has_moved and not frame.run.entry:
            slot.readers.add("")
        return join_all(store.value for store in slot.lasting())
    slot.readers.add(frame.run.entry)
    fresh = frame.run.fresh.get(slot)
    return _after_move(slot, frame) if fresh is None else fresh


def _after_move(slot: Slot, frame: Frame) -> Value:
    stores = slot.lasting() or slot.stores
    if not stores:
        return unset(slot)
    loose = [store.value for store in stores if store.role is None]
    if len(loose) < len(stores) and not any(type(each) is Data and each.tensor for each in loose):
        value = join_all(store.value for store in stores if store.role)
        if type(value) is Layer or type(value) is Container:
            return value
        role = MemberKind.PARAMETER if any(store.role is MemberKind.PARAMETER for store in stores) else None
        storage = value.storage if type(value) is Data else None
        grad = value.grad if type(value) is Data else None
        return Data(True, True, role=role, storage=storage, grad=grad, dims=getattr(value, "dims", None))
    value = join_all(loose)
    if (
        "device" in slot.name.lower()
        and not isinstance(value, Holder)
        and not getattr(value, "tensor", False)
    ):
        return Device(slot)
    if "dtype" in slot.name.lower() and type(value) is Data and not value.tensor:
        return Plain.DTYPE
    if type(value) is Data and value.on_model_device and not value.tensor:
        return unset(slot)
    return read_from(slot, value, frame)


def _foreign_attribute(instance: Instance, name: str, frame: Frame) -> Value | None:
    """What a base class whose source is not read gives."""
    if not instance.cls.is_module:
        return None
    if name in ("device", "dtype", "training"):
        return Device() if name == "device" else Plain.DTYPE if name == "dtype" else Plain.NUMBER
    role = _foreign_role(instance, name)
    if role is None:
        return None
    grad = Grad.ASKED if role is MemberKind.PARAMETER else None
    state = Data(True, not frame.run.before_move, dims=SOME_DIMS, role=role, grad=grad, storage=Storage(role))
    state.made_on_cpu = frame.run.before_move
    return state


def _foreign_role(instance: Instance, name: str) -> MemberKind | None:
    if not instance.cls.has_unknown_base:
        return None
    if name in names.LOSS_BUFFERS and any(map(names.WEIGHTED_LOSS.fullmatch, instance.cls.foreign_bases)):
        return MemberKind.BUFFER
    if name in names.LAYER_PARAMETERS:
        return MemberKind.PARAMETER
    return MemberKind.BUFFER if name in names.LAYER_BUFFERS else None


def read_member(member: Member, receiver: Value | None, frame: Frame) -> Value:
    node = member.node
    if isinstance(node, ast.Assign | ast.AnnAssign):
        return scopes.read_static(member.owner.file, node, SlotScope.CLASS, frame, member.owner)
    function = Function(member.owner.file, node, member.owner, receiver)
    if node.decorator_list:
        decorators = decorators_of(node)
        if "staticmethod" in decorators:
            function.receiver = None
        elif "classmethod" in decorators:
            function.receiver = receiver.cls if type(receiver) is Instance else member.owner
        elif decorators & _PROPERTIES:
            return calls.call_function(function, Arguments(), frame) if receiver else UNKNOWN
    return function


def write(
    instance: Instance, name: str, value: Value, frame: Frame, role: MemberKind | None = None
) -> SlotWrite:
    """`instance.name = value`, or a registration if `role` is given."""
    slot, store = slot_of(instance, name), frame.store(value)
    if instance.examined and store.before_move:
        store.entry = ""
    member = instance.cls.members.get(name)
    if member and isinstance(member.node, ast.FunctionDef) and "property" in decorators_of(member.node):
        return store  # Its setter decides where the value goes.
    if instance.cls.is_module:
        store.ready = instance.initialised is not None
        store.role = role or _role_of(value) or _role_of_name(slot, instance, store)
    if store.role:
        factories.forget_ties(frame, lambda storage: storage.store in slot.stores)
        _register(slot, store, frame)
    elif isinstance(value, Holder):
        value.holder = value.holder or slot
    slot.stores.append(store)
    if not frame.run.before_move:
        frame.run.fresh[slot] = replace(value, holder=None) if type(value) is Container else value
    return store


def _role_of(value: Value) -> MemberKind | None:
    if type(value) is Layer or (type(value) is Instance and value.cls.is_module):
        return MemberKind.CHILD
    if type(value) is not Data or value.distribution:
        return None
    # A buffer that is assigned to a second name is not registered again, unless it is an `nn.Buffer`.
    return None if value.role is MemberKind.BUFFER and value.storage and value.storage.layer else value.role


def _role_of_name(slot: Slot, instance: Instance, store: SlotWrite) -> MemberKind | None:
    """A name that is registered stays so, whatever is assigned to it."""
    computed = _matching(instance, slot.name) if type(store.value) is Data else []
    for known in (slot, *computed):
        for earlier in known.stores:
            if earlier.role and not earlier.excludes(store):
                return earlier.role
    return MemberKind.BUFFER if _foreign_role(instance, slot.name) is MemberKind.BUFFER else None


def _register(slot: Slot, store: SlotWrite, frame: Frame) -> None:
    value = store.value
    if type(value) is Layer:
        register(value)
    elif type(value) is Data and value.storage:
        if value.storage.role is None:
            value.storage.role, value.storage.store = store.role, store
        elif store.role is MemberKind.BUFFER and not any(each.value is value for each in slot.stores):
            factories.note_tie(value, slot, frame)
        if frame.run.entry in FORWARD_PASSES and value.dims and value.sources and _needs_device(slot, frame):
            frame.record(UseKind.STORED, value, None)


def _needs_device(slot: Slot, frame: Frame) -> bool:
    """Whether its class may compute with a buffer as it is. It may instead move it, or only test it."""
    scope = frame.owner.node if frame.owner else frame.statement
    if any(f".{slot.name}.{move}(" in frame.file.source.lines_of(scope) for move in TENSOR_UPLOADS):
        return False
    tests = [node.test for node in ast.walk(scope) if isinstance(node, ast.If | ast.IfExp | ast.While)]
    tested = {node for test in tests for node in ast.walk(test)}
    reads = {
        node
        for node in ast.walk(scope)
        if isinstance(node, ast.Attribute) and node.attr == slot.name and isinstance(node.ctx, ast.Load)
    }
    return not (reads and reads <= tested)


def probe(instance: Instance, name: str, frame: Frame) -> None:
    slot_of(instance, name).uses.append(Use(UseKind.PROBED, frame.site(), frame.run.entry))
