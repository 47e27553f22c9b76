"""Handing a repaired model's new parameters to an optimizer that was made before."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack

from torch import Tensor, optim

from torchstray.mend.homes import ModuleTree
from torchstray.mend.members import adopted_members, is_module
from torchstray.mend.record import amend, record_of


def held_by(optimizer: optim.Optimizer) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


def add_to_optimizer(household: ModuleTree, optimizers: tuple[optim.Optimizer, ...], undo: ExitStack) -> None:
    """New parameters join the first group of the first optimizer. One more would break its scheduler."""
    if not optimizers:
        return
    held = set().union(*map(held_by, optimizers))
    new = {
        id(tensor): (name, tensor)
        for name, tensor in _adopted_parameters(household)
        if id(tensor) not in held
    }
    group = optimizers[0].param_groups[0]
    for key, additions in zip(("param_names", "params"), zip(*new.values(), strict=True), strict=False):
        if key in group:
            undo.callback(group[key].__delitem__, slice(len(group[key]), None))
            group[key].extend(additions)
    for module in household.modules:
        known = [reference for reference in record_of(module).optimizers if reference() is not None]
        amend(module, optimizers=tuple(dict.fromkeys([*known, *map(weakref.ref, optimizers)])))


def _adopted_parameters(household: ModuleTree) -> Iterator[tuple[str, Tensor]]:
    adopted: set[int] = set()
    for module in household.modules:
        for member in adopted_members(module).values():
            adopted.update(map(id, member.parameters() if is_module(member) else [member]))
    for name, parameter in household.root.named_parameters():
        if id(parameter) in adopted and parameter.requires_grad:
            yield name, parameter
