"""The constants of a model, in the groups about which a repair decides as one."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from torch import Tensor, nn

from torchstray.analysis.model_index import memory_of
from torchstray.analysis.strays import subject_of
from torchstray.mend import own_code
from torchstray.mend.homes import ModuleTree
from torchstray.mend.record import amend, record_of
from torchstray.mend.treatment import is_tensor
from torchstray.state.holding import REGISTERED_SLOTS, Reference


@dataclass(frozen=True)
class Constant:
    """One tensor or distribution, in every instance of one class."""

    owner: type
    path: str


def constants_in(household: ModuleTree) -> Iterator[tuple[Constant, nn.Module, Tensor]]:
    """A second name for a registered tensor is no constant: it goes wherever that one goes."""
    tensors = [
        (module, held) for module, holdings in household.members for held in holdings if is_tensor(held.value)
    ]
    registered = {id(memory_of(held.value)) for _, held in tensors if held.slot in REGISTERED_SLOTS}
    for module, holding in tensors:
        if id(memory_of(holding.value)) not in registered and not holding.value.requires_grad:
            yield Constant(type(module), subject_of(holding).path), module, holding.value


def decide(household: ModuleTree, decision: str, chosen: Collection[Constant]) -> None:
    """Add the chosen constants to `left` or `uncast`, in the record of each module that has them."""
    for constant, module, _ in constants_in(household) if chosen else ():
        if constant in chosen:
            amend(module, **{decision: getattr(record_of(module), decision) | {constant.path}})


def evidently_for_the_cpu(household: ModuleTree) -> set[Constant]:
    """What can be told without running the model."""
    return {
        Constant(type(module), holding.path)
        for module, holdings in household.members
        for holding in holdings
        if holding is holding.attribute and _is_for_the_cpu(type(module), holding)
    }


def _is_for_the_cpu(owner: type, holding: Reference) -> bool:
    if holding.slot in REGISTERED_SLOTS or not is_tensor(holding.value):
        return False
    return own_code.reads_as_array(owner, holding.key) or (
        could_be_lengths(holding.value) and own_code.passes_to_host_function(owner, holding.key)
    )


def could_be_lengths(tensor: Tensor) -> bool:
    return tensor.dim() == 1 and not tensor.is_floating_point()
