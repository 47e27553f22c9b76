"""One move: converts each tensor once, puts the result wherever the tensor was held, and can go back."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchstray.compat.conversion import (
    Convert,
    is_wrapper,
    method_behind,
    overwrite,
    parameters_left_in_place,
)
from torchstray.compat.parameters import can_take_data
from torchstray.compat.storage import disable_torch_function
from torchstray.mend.failures import explain, listed, warn
from torchstray.mend.plain_tensors import RegisteredSlot
from torchstray.mend.plan import MovePlan
from torchstray.mend.policy import MovePolicy, adapted
from torchstray.mend.storage_groups import (
    StorageGroup,
    converted_compactly,
    converted_together,
    storage_groups,
)
from torchstray.mend.ties import keeping_ties
from torchstray.state.contents import OWN_PREFIX
from torchstray.state.object_graph import Node, Place
from torchstray.state.reference import ReferenceKind
from torchstray.state.writing import Writer

# A cast to a narrower type can be undone only from the originals. A large model cannot afford to keep them.
_SMALL_MODEL_BYTES = 32 * 2**20
_RESULTS = "_torchstray_results"

_Values = list[tuple[Tensor, Tensor | None]]
"""For each member of a group, its data and its gradient."""


class _Step(NamedTuple):
    moved: StorageGroup | RegisteredSlot
    device: torch.device
    dtype: torch.dtype
    originals: _Values | None
    narrowed: bool


class MoveTransaction:
    """Call it in place of the conversion that `nn.Module` hands down to its children.

    Each old tensor is let go as soon as its successor is in place, so a move needs no more memory than
    torch's own. With `copies`, no tensor is changed in place, and gradients flow back to the originals.
    """

    def __init__(self, convert: Convert, plan: MovePlan, copies: bool = False) -> None:
        self.writer = Writer()
        self._convert = convert
        self._policies = policies = plan.tensors
        self._slots = plan.plain.slots
        self._convert_once = convert_once = _shared_between_siblings(convert)
        self._conversions = {policy: keeping_ties(adapted(convert_once, policy)) for policy in MovePolicy}
        with disable_torch_function():
            self._in_place = set() if copies else set(filter(_keeps_identity, policies))
            size = plan.plain.size + sum(node.value.numel() * node.value.element_size() for node in policies)
        self._is_small = size <= _SMALL_MODEL_BYTES
        self._waiting = {node: group for group in storage_groups(policies, copies) for node in group.nodes}
        self._nodes: dict[int, tuple[Callable[[], Tensor | None], Node]] = {}
        self._finished: dict[int, Tensor] = {}
        self._steps: list[_Step] = []
        self._failed_at: StorageGroup | RegisteredSlot | None = None
        for node in policies:
            self._recognise(node)

    def __call__(self, tensor: Tensor) -> Tensor:
        slot = self._slots.pop(id(tensor), None)
        if slot is not None and slot.key in slot.table and slot.table[slot.key] is tensor:
            return self._move_plain(tensor, slot)
        if id(tensor) in self._finished:
            return tensor
        seen, node = self._nodes.get(id(tensor), (None, None))
        if seen is None or node is None or seen() is not tensor:
            return self._convert(tensor)
        self.carry([node])
        moved: Tensor = node.value
        return moved

    def carry(self, nodes: Iterable[Node]) -> None:
        """Convert those that are not converted yet."""
        for node in nodes:
            if (group := self._waiting.get(node)) is not None:
                self._failed_at = group
                self._move_group(group)
                self._failed_at = None

    def has_carried(self, node: Node) -> bool:
        return node not in self._waiting

    def rollback(self, error: BaseException) -> None:
        """Put back all that was converted, and say in `error` what failed and how things stand."""
        path = self._failed_at and _path(self._failed_at)
        where = f"`{path}`" if path else "it"
        rounded = [_path(step.moved) for step in self._steps if step.narrowed and not step.originals]
        try:
            while self._steps:
                self._undo(self._steps[-1])
                self._steps.pop()
        except Exception as second:
            stuck = listed(_path(step.moved) for step in self._steps)
            outcome = f"It could not take back {stuck} either ({second}). Repeat the move to finish it."
        else:
            outcome = "Everything is back where it was."
            outcome += f" The cast had already rounded {listed(rounded)}." if rounded else ""
        explain(error, f"torchstray could not move {where}. {outcome}")

    def _move_plain(self, tensor: Tensor, slot: RegisteredSlot) -> Tensor:
        """The short way, for a tensor that has this one reference. torch stores the result where it can."""
        self._failed_at = slot
        is_parameter = slot.kind is ReferenceKind.PARAMETER
        result = self._convert(tensor) if is_parameter else self._convert_once(tensor)
        if result is not tensor:
            gradient = tensor.grad if is_parameter else None
            step = self._step(
                slot, tensor, result, lambda: [(tensor.data if is_parameter else tensor, gradient)]
            )
            if is_parameter and (gradient is not None or not can_take_data(tensor, result)):
                result = self._overwritten(tensor, result, gradient)
            self._steps.append(step)
        self._failed_at = None
        return result

    def _overwritten(self, parameter: Tensor, value: Tensor, gradient: Tensor | None) -> Tensor:
        if gradient is not None:
            gradient = self._convert(gradient)
            self._finished[id(gradient)] = gradient
        _overwrite_with_gradient(parameter, value, gradient)
        self._finished[id(parameter)] = parameter
        return parameter

    def _move_group(self, group: StorageGroup) -> None:
        nodes = group.nodes
        convert = self._conversions[max(map(self._policies.__getitem__, nodes))]
        values = self._converted(group, convert)
        first, result = nodes[0].value, values[0][0]
        if result is not first:
            step = self._step(group, first, result, lambda: list(map(self._current, group.members)))
            self._install(group, values, convert)
            self._steps.append(step)
        self._finished.update({id(gradient): gradient for _, gradient in values if gradient is not None})
        for node in nodes:
            del self._waiting[node]

    def _step(
        self, moved: StorageGroup | RegisteredSlot, old: Tensor, new: Tensor, originals: Callable[[], _Values]
    ) -> _Step:
        device, dtype = old.device, old.dtype
        narrowed = new.dtype is not dtype and new.dtype.itemsize <= dtype.itemsize
        # Originals that stay on the device which is being left take no room from the one being filled.
        keeps = self._is_small or ((narrowed or new.is_meta) and new.device != device)
        return _Step(moved, device, dtype, originals() if keeps else None, narrowed)

    def _undo(self, step: _Step) -> None:
        def back(tensor: Tensor) -> Tensor:
            return tensor.to(step.device, step.dtype)

        group = step.moved if isinstance(step.moved, StorageGroup) else self._group_of(step.moved)
        self._install(group, step.originals or self._converted(group, back), back)

    def _group_of(self, slot: RegisteredSlot) -> StorageGroup:
        tensor = slot.table[slot.key]
        node = Node(tensor, places=[Place(Node(slot.module), slot.kind, slot.key, id(tensor))])
        if slot.kind is ReferenceKind.PARAMETER:
            self._in_place.add(node)
        return StorageGroup([node])

    def _converted(self, group: StorageGroup, convert: Convert) -> _Values:
        """All that can run out of memory happens here, before anything is changed."""
        first = group.members[0]
        if len(group.members) > 1:
            results = converted_together([node.value for node in group.members], convert)
        elif first in self._in_place:
            with torch.no_grad():
                results = [convert(first.value)]
        else:
            results = [
                convert(first.value) if first.is_registered else converted_compactly(first.value, convert)
            ]
        gradients = [self._gradient(node) for node in group.members]
        if any(gradient is not None for gradient in gradients):
            with torch.no_grad():
                gradients = [None if gradient is None else convert(gradient) for gradient in gradients]
        return list(zip(results, gradients, strict=True))

    def _install(self, group: StorageGroup, values: _Values, convert: Convert) -> None:
        for node, (result, gradient) in zip(group.members, values, strict=True):
            if node in self._in_place:
                _overwrite_with_gradient(node.value, result, gradient)
            else:
                self._replace(node, result)
        for view in group.views:
            retaken = view.retaken()
            self._replace(view.node, convert(view.node.value) if retaken is None else retaken)

    def _replace(self, node: Node, result: Tensor) -> None:
        if not is_wrapper(result):
            for name, held in vars(node.value).items():
                if not name.startswith(OWN_PREFIX):
                    vars(result).setdefault(name, held)
        node.copy_on_write = False
        self.writer.replace(node, result)
        self._recognise(node)

    def _gradient(self, node: Node) -> Tensor | None:
        gradient: Tensor | None = node.value.grad if node in self._in_place else None
        return gradient

    def _current(self, node: Node) -> tuple[Tensor, Tensor | None]:
        return node.value.data if node in self._in_place else node.value, self._gradient(node)

    def _recognise(self, node: Node) -> None:
        """An override of `_apply` may pass the old tensor again, or the new one."""
        tensor = node.value
        # A swap refuses a tensor that is weakly held.
        may_be_swapped = is_wrapper(tensor) or node in self._in_place
        self._nodes[id(tensor)] = (lambda: tensor) if may_be_swapped else weakref.ref(tensor), node


@contextmanager
def move_transaction(convert: Convert, plan: MovePlan, copies: bool = False) -> Iterator[MoveTransaction]:
    """A move that is undone if it fails, and that reports what it could not write."""
    transaction = MoveTransaction(convert, plan, copies)
    try:
        with parameters_left_in_place():
            yield transaction
    except BaseException as error:
        transaction.rollback(error)
        raise
    if refused := transaction.writer.refused:
        warn(
            f"{listed(node.path for node in refused)} stayed behind, in a place that cannot be written. "
            "Keep it in an attribute, a list or a dict."
        )


def _shared_between_siblings(convert: Convert) -> Convert:
    """An unrepaired parent hands one conversion to each repaired child, and two may hold the same tensor.

    The results are kept on the conversion, which torch makes anew for each move.
    """
    if method_behind(convert) is None:
        return convert
    results: dict[int, tuple[weakref.ref[Tensor], Tensor]] = vars(convert).setdefault(_RESULTS, {})

    def convert_once(tensor: Tensor) -> Tensor:
        if (earlier := results.get(id(tensor))) and earlier[0]() is tensor:
            return earlier[1]
        result = convert(tensor)
        if result is not tensor and type(tensor) is Tensor and not tensor.requires_grad:
            results[id(tensor)] = weakref.ref(tensor), result
        return result

    convert_once.__qualname__ = convert.__qualname__
    return convert_once


def _keeps_identity(node: Node) -> bool:
    """Optimizers and memoisers hold these, where no reference can be replaced."""
    tensor = node.value
    if not tensor.is_leaf:
        return False
    is_trained = isinstance(tensor, nn.Parameter) or (tensor.requires_grad and not node.copy_on_write)
    return is_trained or node.memoised or any(place.slot is ReferenceKind.PARAMETER for place in node.places)


def _overwrite_with_gradient(leaf: Tensor, value: Tensor, gradient: Tensor | None) -> None:
    if gradient is not None:
        leaf.grad = None
    overwrite(leaf, value)
    if gradient is not None:
        leaf.grad = gradient


def _path(moved: StorageGroup | RegisteredSlot) -> str:
    return moved.members[0].path if isinstance(moved, StorageGroup) else moved.prefix + moved.key
