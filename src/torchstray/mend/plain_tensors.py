"""The bulk of a model, which a move can pass over quickly: registered tensors that nothing else refers to."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchstray.compat.backing import PLAIN_TYPES, untyped_storage
from torchstray.compat.modules import BOOKKEEPING, own_buffers, own_children, own_parameters
from torchstray.compat.storage import disable_torch_function, storage_of
from torchstray.mend.methods import Override
from torchstray.mend.record import Record
from torchstray.mend.ties import TIE
from torchstray.state.contents import ATOMS
from torchstray.state.ignoring import MARK
from torchstray.state.reference import ReferenceKind

_INERT = ATOMS | {Override, Record}
_STOCK = f"{nn.__name__}.modules."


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
    if TIE in vars(untyped_storage(tensor)):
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
