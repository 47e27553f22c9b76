"""How far a move may change each thing that a model holds."""

import re
from enum import IntEnum

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from torchstray.compat.conversion import Convert, is_wrapper, method_behind
from torchstray.compat.storage import disable_torch_function
from torchstray.mend.record import record_of
from torchstray.state.reference import REGISTERED_SLOTS, Reference, ReferenceKind
from torchstray.state.tags import device_of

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


class Policies:
    """Judges the references of a walk. What is decided for a container holds for all that is in it."""

    def __init__(self) -> None:
        self._known: dict[Reference, MovePolicy] = {}

    def of(self, reference: Reference) -> MovePolicy:
        holder = reference.parent
        if holder is None:
            return MovePolicy.CONSTANT
        if reference.ignored:
            return MovePolicy.LEFT
        if reference.slot in REGISTERED_SLOTS:
            return MovePolicy.REGISTERED
        if reference not in self._known:
            inherited = MovePolicy.CONSTANT if is_module(holder.value) else self.of(holder)
            self._known[reference] = min(inherited, _own_policy(reference, holder.value))
        return self._known[reference]

    def enters(self, reference: Reference) -> bool:
        value = reference.value
        return self.of(reference) is not MovePolicy.LEFT and not (is_tensor(value) and is_wrapper(value))


def is_tensor(value: object) -> bool:
    return issubclass(type(value), Tensor)


def is_module(value: object) -> bool:
    return issubclass(type(value), nn.Module)


def is_no_module(reference: Reference) -> bool:
    return not is_module(reference.value)


def _own_policy(reference: Reference, holder: object) -> MovePolicy:
    for stays in _STAYS:
        if stays(reference, holder):
            return MovePolicy.LEFT
    attribute = reference.attribute
    owner = attribute.parent
    if owner is not None and is_module(owner.value):
        record = record_of(owner.value)
        if record.left or record.uncast:
            path = reference.path_from(owner)
            if path in record.left:
                return MovePolicy.LEFT
            if path in record.uncast:
                return MovePolicy.UNCAST
    return MovePolicy.CONSTANT


def _is_filed_by_placement(reference: Reference, holder: object) -> bool:
    """A cache with an entry for each device or dtype is right as it is."""
    if reference.slot not in (ReferenceKind.ITEM, ReferenceKind.MEMO) or reference.owner is None:
        return False
    return any(
        type(part) in (torch.device, torch.dtype) or (type(part) is str and _DEVICE_NAME.fullmatch(part))
        for part in (reference.key if type(reference.key) is tuple else (reference.key,))
    )


def _is_batch_sizes(reference: Reference, holder: object) -> bool:
    return issubclass(type(holder), PackedSequence) and reference.key == "batch_sizes"


def _is_generator_state(reference: Reference, holder: object) -> bool:
    if type(reference.value) is not Tensor:
        return False
    with disable_torch_function():
        if reference.value.dtype is not torch.uint8 or reference.value.dim() != 1:
            return False
        return reference.value.numel() == _GENERATOR_STATE_SIZE or "rng" in reference.path.lower()


def _is_layer_of_the_class(reference: Reference, holder: object) -> bool:
    """Layers and parameters change in place, which all other instances would see."""
    if not (
        is_module(reference.value)
        or (is_tensor(reference.value) and isinstance(reference.value, nn.Parameter))
    ):
        return False
    return is_on_class(reference) and not is_memoised(reference)


def is_on_class(reference: Reference) -> bool:
    return _passes_through(reference, ReferenceKind.CLASS_ATTRIBUTE)


def is_memoised(reference: Reference) -> bool:
    return _passes_through(reference, ReferenceKind.MEMO)


def _passes_through(reference: Reference, slot: ReferenceKind) -> bool:
    for step in reference.lineage():
        if step.slot is slot:
            return True
        if step.parent is None or is_module(step.parent.value):
            break
    return False


_STAYS = (_is_filed_by_placement, _is_batch_sizes, _is_generator_state, _is_layer_of_the_class)


def adapted(convert: Convert, policy: MovePolicy) -> Convert:
    """`convert`, held back as far as the policy asks."""
    if policy is MovePolicy.REGISTERED:
        return convert
    discards_values = method_behind(convert) == "to_empty"

    def convert_constant(tensor: Tensor) -> Tensor:
        keeps_values = discards_values and device_of(tensor).type != "meta"
        if tensor.is_quantized or (
            policy is MovePolicy.CONSTANT and tensor.is_floating_point() and not keeps_values
        ):
            return convert(tensor)
        # The conversion is opaque, so an empty tensor shows where it leads.
        dtype = tensor.dtype.to_real() if tensor.is_complex() else tensor.dtype
        probe = convert(torch.empty(0, dtype=dtype, device=tensor.device))
        if discards_values:
            return tensor.to(probe.device) if keeps_values else convert(tensor)
        return convert(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)

    return convert_constant
