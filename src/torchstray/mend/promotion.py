"""Turning what was meant to be trained into parameters."""

import copy
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from torchstray.compat.registration import drop_buffer, parameter_table
from torchstray.mend import own_code
from torchstray.mend.failures import naming
from torchstray.mend.homes import ModuleTree
from torchstray.mend.members import is_module, is_trainable_leaf
from torchstray.mend.record import amend, record_of
from torchstray.mend.treatment import is_memoised, is_on_class, is_tensor
from torchstray.state.holding import Reference, ReferenceKind
from torchstray.state.memos import MEMOISER

Owned = tuple[nn.Module, Reference]


def take_over_class_members(household: ModuleTree) -> bool:
    """Give the model its own copy of each layer or trainable tensor that it had from a class."""
    copies: dict[int, Any] = {id(module): module for module in household.modules}
    changed = False
    for module, holdings in household.members:
        wanted = {
            holding.attribute: None
            for holding in holdings
            if holding.attribute.slot is ReferenceKind.CLASS_ATTRIBUTE
            and type(holding.attribute.value) is not MEMOISER
            and (is_module(holding.value) or is_trainable_leaf(holding.value))
        }
        # A class's list of its own instances is a registry, and no part of any one of them.
        registries = {holding.attribute for holding in holdings if isinstance(holding.value, type(module))}
        for attribute in [attribute for attribute in wanted if attribute not in registries]:
            with naming("copy", household.path(module, attribute)):
                vars(module)[attribute.key] = copy.deepcopy(attribute.value, copies)
            changed = True
    return changed


def promote(household: ModuleTree, undo: ExitStack) -> None:
    """Make each leaf that needs gradients a Parameter. It stays the object that an optimizer may have."""
    leaves = [owned for owned in own_tensors(household) if is_trainable_leaf(owned[1].value)]
    registered = {id(held) for module in household.modules for held in parameter_table(module).values()}
    leaves = [(module, holding) for module, holding in leaves if id(holding.value) not in registered]
    # Assigning a Parameter registers it, and its name then refuses a plain tensor.
    stay_plain = {id(holding.value) for module, holding in leaves if _is_assigned(module, holding)}
    for module, holding in leaves:
        tensor, name, record = holding.value, holding.attribute.key, record_of(module)
        if _is_a_stored_input(module, holding):
            continue
        if id(tensor) not in stay_plain and type(tensor) is Tensor:
            tensor.__class__ = nn.Parameter
            undo.callback(setattr, tensor, "__class__", Tensor)
        is_parameter = isinstance(tensor, nn.Parameter) and id(tensor) not in stay_plain
        if is_parameter and holding is holding.attribute and id(tensor) not in registered:
            _register(module, holding)
            registered.add(id(tensor))
            amend(module, promoted=record.promoted | {name})
        else:
            amend(module, trainable=record.trainable | {name})


def _register(module: nn.Module, holding: Reference) -> None:
    if holding.slot is ReferenceKind.BUFFER:
        drop_buffer(module, holding.key)
    vars(module).pop(holding.key, None)
    parameter_table(module)[holding.key] = holding.value


def _is_assigned(module: nn.Module, holding: Reference) -> bool:
    if holding is not holding.attribute:
        return False
    # A class attribute or a slot of that name would be found before the parameter.
    kind, name = type(module), holding.key
    return own_code.reassigns(kind, name) or own_code.hands_on(kind, name) or hasattr(kind, name)


def _is_a_stored_input(module: nn.Module, holding: Reference) -> bool:
    return own_code.stores_argument(type(module), str(holding.attribute.key))


def own_tensors(household: ModuleTree) -> list[Owned]:
    return [
        (module, holding)
        for module, holdings in household.members
        for holding in holdings
        if is_tensor(holding.value)
        and holding.slot is not ReferenceKind.PARAMETER
        and not is_on_class(holding)
        and not is_memoised(holding)
    ]
