"""How far a move may change each thing that a model holds."""

import re
from enum import IntEnum

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from torchstray.compat.conversion import is_wrapper
from torchstray.compat.storage import disable_torch_function
from torchstray.mend.record import record_of
from torchstray.state.holding import REGISTERED_SLOTS, Reference, ReferenceKind

_DEVICE_NAME = re.compile(r"cpu|mps|(cuda|xla|xpu)(:\d+)?")
_GENERATOR_STATE_SIZE = torch.get_rng_state().numel()


class MovePolicy(IntEnum):
    LEFT = 0
    """Not touched."""
    UNCAST = 1
    """Changes device, and keeps its dtype."""
    CONSTANT = 2
    """Also changes precision. Integers and complex numbers stay so, and `to_empty` keeps values."""
    REGISTERED = 3
    """Exactly what torch does to a parameter or buffer."""


class Treatments:
    """Judges the holdings of a walk. What is decided for a container holds for all that is in it."""

    def __init__(self) -> None:
        self._known: dict[Reference, MovePolicy] = {}

    def of(self, holding: Reference) -> MovePolicy:
        holder = holding.parent
        if holder is None:
            return MovePolicy.CONSTANT
        if holding.ignored:
            return MovePolicy.LEFT
        if holding.slot in REGISTERED_SLOTS:
            return MovePolicy.REGISTERED
        if holding not in self._known:
            inherited = MovePolicy.CONSTANT if _is_module(holder.value) else self.of(holder)
            self._known[holding] = min(inherited, _own_treatment(holding, holder.value))
        return self._known[holding]

    def enters(self, holding: Reference) -> bool:
        value = holding.value
        return self.of(holding) is not MovePolicy.LEFT and not (is_tensor(value) and is_wrapper(value))


def is_tensor(value: object) -> bool:
    return issubclass(type(value), Tensor)


def _is_module(value: object) -> bool:
    return issubclass(type(value), nn.Module)


def _own_treatment(holding: Reference, holder: object) -> MovePolicy:
    for stays in _STAYS:
        if stays(holding, holder):
            return MovePolicy.LEFT
    attribute = holding.attribute
    owner = attribute.parent
    if owner is not None and _is_module(owner.value):
        record = record_of(owner.value)
        if record.left or record.uncast:
            path = holding.path_from(owner)
            if path in record.left:
                return MovePolicy.LEFT
            if path in record.uncast:
                return MovePolicy.UNCAST
    return MovePolicy.CONSTANT


def _is_filed_by_placement(holding: Reference, holder: object) -> bool:
    """A cache with an entry for each device or dtype is right as it is."""
    if holding.slot not in (ReferenceKind.ITEM, ReferenceKind.MEMO) or holding.owner is None:
        return False
    return any(
        type(part) in (torch.device, torch.dtype) or (type(part) is str and _DEVICE_NAME.fullmatch(part))
        for part in (holding.key if type(holding.key) is tuple else (holding.key,))
    )


def _is_batch_sizes(holding: Reference, holder: object) -> bool:
    return issubclass(type(holder), PackedSequence) and holding.key == "batch_sizes"


def _is_generator_state(holding: Reference, holder: object) -> bool:
    if type(holding.value) is not Tensor:
        return False
    with disable_torch_function():
        if holding.value.dtype is not torch.uint8 or holding.value.dim() != 1:
            return False
        return holding.value.numel() == _GENERATOR_STATE_SIZE or "rng" in holding.path.lower()


def _is_layer_of_the_class(holding: Reference, holder: object) -> bool:
    """Layers and parameters change in place, which all other instances would see."""
    if not (
        _is_module(holding.value) or (is_tensor(holding.value) and isinstance(holding.value, nn.Parameter))
    ):
        return False
    return is_on_class(holding) and not is_memoised(holding)


def is_on_class(holding: Reference) -> bool:
    return _passes_through(holding, ReferenceKind.CLASS_ATTRIBUTE)


def is_memoised(holding: Reference) -> bool:
    return _passes_through(holding, ReferenceKind.MEMO)


def _passes_through(holding: Reference, slot: ReferenceKind) -> bool:
    for step in holding.lineage():
        if step.slot is slot:
            return True
        if step.parent is None or _is_module(step.parent.value):
            break
    return False


_STAYS = (_is_filed_by_placement, _is_batch_sizes, _is_generator_state, _is_layer_of_the_class)
