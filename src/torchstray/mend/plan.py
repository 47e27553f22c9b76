"""All that one move needs to know, gathered before anything changes."""

import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn, optim

from torchstray.compat.backing import PLAIN_TYPES, untyped_storage
from torchstray.compat.modules import BOOKKEEPING, own_buffers, own_children, own_parameters
from torchstray.compat.storage import disable_torch_function, storage_of
from torchstray.mend.methods import Override
from torchstray.mend.policy import MovePolicy, Policies, is_tensor
from torchstray.mend.record import Record
from torchstray.state.contents import ATOMS, MEMOISER
from torchstray.state.ignoring import MARK
from torchstray.state.object_graph import Node, ObjectGraph
from torchstray.state.reference import DISTRIBUTIONS, REGISTERED_SLOTS, Reference, ReferenceKind
from torchstray.state.walk import Walk

_INERT = ATOMS | {Override, Record}
_STOCK = f"{nn.__name__}.modules."

# Optimizers keep these on the CPU on purpose, unless they are capturable or fused.
_HOST_STATE = ("step", "mu_product")


class RegisteredSlot(NamedTuple):
    """The one place where a tensor is registered."""

    module: nn.Module
    kind: ReferenceKind
    key: str
    table: Any
    prefix: str
    """The module's path, with a dot."""


class PlainTensors:
    """Holds no tensor, so that each is freed as soon as it is converted."""

    def __init__(self, root: nn.Module | None = None) -> None:
        self.slots: dict[int, RegisteredSlot] = {}
        """By the id of each tensor that has no attributes, no second name, and memory of its own."""
        self.stock_layers: dict[int, nn.Module] = {}
        """torch's own layers that hold such tensors and nothing else."""
        self.size = 0
        self._users: dict[int, list[int]] = {}
        if root is not None:
            with disable_torch_function():
                self._scan(root)

    def omitted(self) -> set[int]:
        """The ids of what a walk need not show."""
        return {*self.slots, *self.stock_layers}

    def release(self, tensors: Iterable[Tensor]) -> Iterator[tuple[Tensor, RegisteredSlot]]:
        """Give up each tensor that is, or shares memory with, one of these."""
        for tensor in tensors:
            for user in self._users.get(id(storage_of(tensor)), ()):
                if (slot := self.slots.pop(user, None)) is not None:
                    yield slot.table[slot.key], slot

    def tensors(self) -> Iterator[Tensor]:
        return (slot.table[slot.key] for slot in self.slots.values())

    def _scan(self, root: nn.Module) -> None:
        seen, pending = {id(root)}, [(root, "")]
        while pending:
            module, prefix = pending.pop()
            if MARK in vars(module):
                continue
            is_plain = self._add_table(module, ReferenceKind.PARAMETER, own_parameters(module), prefix)
            is_plain &= self._add_table(module, ReferenceKind.BUFFER, own_buffers(module), prefix)
            children = own_children(module)
            if is_plain and not children and module is not root and _is_stock(module):
                self.stock_layers[id(module)] = module
            for name, child in children.items():
                if child is not None and id(child) not in seen:
                    seen.add(id(child))
                    pending.append((child, f"{prefix}{name}."))
        for users in self._users.values():
            for user in users if len(users) > 1 else ():
                self.slots.pop(user, None)
        if len(self.slots) < sum(map(len, self._users.values())):
            self._keep_whole_layers()

    def _add_table(self, module: nn.Module, kind: ReferenceKind, table: Any, prefix: str) -> bool:
        """Gives whether all in the table are plain."""
        is_plain = True
        for key, tensor in table.items():
            if tensor is None:
                continue
            if type(tensor) not in PLAIN_TYPES or not _is_simple(tensor, kind):
                is_plain = False
                continue
            storage = untyped_storage(tensor)
            self.size += tensor.nbytes
            self._users.setdefault(id(storage), []).append(id(tensor))
            self.slots[id(tensor)] = RegisteredSlot(module, kind, key, table, prefix)
        return is_plain

    def _keep_whole_layers(self) -> None:
        for key, layer in list(self.stock_layers.items()):
            tensors = (*own_parameters(layer).values(), *own_buffers(layer).values())
            if any(tensor is not None and id(tensor) not in self.slots for tensor in tensors):
                del self.stock_layers[key]


def _is_simple(tensor: Tensor, kind: ReferenceKind) -> bool:
    if tensor.layout is not torch.strided or tensor.is_nested or not (tensor.is_cpu or tensor.is_cuda):
        return False
    if kind is ReferenceKind.BUFFER and tensor.requires_grad:
        return False
    attributes = vars(tensor)
    return tensor.is_leaf and (not attributes or ATOMS.issuperset(map(type, attributes.values())))


def _is_stock(layer: nn.Module) -> bool:
    if not type(layer).__module__.startswith(_STOCK):
        return False
    attributes = vars(layer)
    for name in attributes.keys() - BOOKKEEPING:
        held = attributes[name]
        if type(held) not in _INERT and not (
            type(held) in (tuple, list) and ATOMS.issuperset(map(type, held))
        ):
            return False
    return True


class MovePlan:
    """Holds nodes and no references, since those would keep every old tensor alive."""

    def __init__(self, plain: PlainTensors | None = None) -> None:
        self.plain = plain or PlainTensors()
        """What needs no node."""
        self.graph = ObjectGraph()
        self.tensors: dict[Node, MovePolicy] = {}
        self.modules: dict[Node, None] = {}
        self.states: dict[Node | None, list[Node]] = {}
        """The optimizers' tensors, under the node of the parameter that they belong to, if it has one."""
        self._values: list[Node] = []

    def add(self, root: object, enters: Callable[[Reference], bool] = lambda reference: True) -> list[Node]:
        """Take in `root`, and give the nodes of what it holds. What `enters` refuses has no contents."""
        policies = Policies()
        found: dict[Node, None] = {}
        omitted = self.plain.omitted()

        def is_entered(reference: Reference) -> bool:
            return id(reference.value) not in omitted and policies.enters(reference) and enters(reference)

        for reference in Walk(root, is_entered, omitted):
            policy, kind = policies.of(reference), type(reference.value)
            if policy is MovePolicy.LEFT:
                continue
            node = self.graph.add(reference)
            found[node] = None
            if is_tensor(reference.value):
                self.tensors[node] = _combined(self.tensors.get(node, policy), policy)
            elif issubclass(kind, nn.Module):
                self.modules[node] = None
            elif issubclass(kind, DISTRIBUTIONS):
                # Like tensors, these are values that other models may hold too.
                self._values.append(node)
        self._add_released([node.value for node in found if node in self.tensors])
        return list(found)

    def _add_released(self, tensors: list[Any]) -> None:
        for tensor, slot in self.plain.release(tensors):
            holder = Reference(slot.module)
            self.graph.add(holder)
            node = self.graph.add(Reference(tensor, holder, slot.kind, slot.key))
            node.route = Reference(None, Reference(None), slot.kind, slot.prefix + slot.key)
            self.tensors[node] = MovePolicy.REGISTERED

    def add_state_of(self, optimizer: optim.Optimizer) -> None:
        for index, (parameter, group) in enumerate(_parameters(optimizer)):
            state = optimizer.state.get(parameter)
            if not state:
                continue
            self._add_released([parameter])
            on_host = () if group.get("capturable") or group.get("fused") else _HOST_STATE
            for reference in Walk(state):
                if reference.slot is ReferenceKind.ITEM and reference.key in on_host:
                    continue
                node = self.graph.add(reference)
                if reference.parent is None:
                    node.route = Reference(
                        None,
                        Reference(None, None, ReferenceKind.ATTRIBUTE, "state"),
                        ReferenceKind.ITEM,
                        index,
                    )
                if is_tensor(node.value) and node not in self.tensors:
                    is_counter = node.value.dim() == 0 and (
                        parameter.dim() > 0 or reference.key in _HOST_STATE
                    )
                    self.tensors[node] = MovePolicy.UNCAST if is_counter else MovePolicy.CONSTANT
                    self.states.setdefault(self.graph.find(parameter), []).append(node)

    def close(self, copied: Iterable[Node] = ()) -> None:
        """After the last addition. `copied`, and all that is in it, is never written to."""
        self.graph.mark_shared([*self._values, *copied])
        self.graph.keep_variables_of_hooks(self.all_modules())

    def all_modules(self) -> list[nn.Module]:
        return [*(node.value for node in self.modules), *self.plain.stock_layers.values()]

    def hidden_modules(self, among: Iterable[Node]) -> list[nn.Module]:
        return [
            node.value
            for node in among
            if node in self.modules
            and node.route.slot not in (ReferenceKind.ROOT, *REGISTERED_SLOTS)
            and id(node.value) not in self.plain.stock_layers
        ]


def _combined(first: MovePolicy, second: MovePolicy) -> MovePolicy:
    """A second name follows the registered one. Between strays, the more careful policy wins."""
    return MovePolicy.REGISTERED if MovePolicy.REGISTERED in (first, second) else min(first, second)


def _parameters(optimizer: optim.Optimizer) -> Iterator[tuple[Any, dict[str, Any]]]:
    return ((parameter, group) for group in optimizer.param_groups for parameter in group["params"])


def memoisers_above(node: Node) -> Iterator[Any]:
    """The `lru_cache` functions that hold this node, at any depth."""
    seen, pending = {node}, [node]
    while pending:
        for place in pending.pop().places:
            if type(place.holder.value) is MEMOISER:
                yield place.holder.value
            elif place.holder.memoised and place.holder not in seen:
                seen.add(place.holder)
                pending.append(place.holder)


def is_global(memoiser: Any) -> bool:
    """Whether it remembers for every model that calls it: it is neither a method nor made for an instance."""
    function = memoiser.__wrapped__
    return type(function) is types.FunctionType and "." not in function.__qualname__
