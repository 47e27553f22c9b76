"""Moving a module together with all that it holds."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from torchstray.compat.conversion import Convert, apply_to, method_behind
from torchstray.mend.failures import listed, warn
from torchstray.mend.plain_tensors import PlainTensors
from torchstray.mend.plan import MovePlan, is_global, memoisers_above
from torchstray.mend.policy import MovePolicy, is_no_module
from torchstray.mend.record import record_of
from torchstray.mend.transaction import move_transaction
from torchstray.state.contents import unlisted_layers
from torchstray.state.ignoring import ignored_names
from torchstray.state.object_graph import Node
from torchstray.state.tags import device_of

_DEVICE_ATTRIBUTES = ("device", "_device", "dev")


def carry(
    module: nn.Module, convert: Convert, own_move: Callable[[Convert], object], recurse: bool = True
) -> MovePlan:
    """Run `own_move`, which converts what is registered, and then convert everything else.

    The class's code goes first, so an `_apply` that holds a tensor back, or carries one itself, is honoured.
    """
    plan = MovePlan(PlainTensors(module) if recurse else None)
    held = plan.add(module) if recurse else plan.add(module, is_no_module)
    modules = [node.value for node in held if node in plan.modules] if recurse else [module]
    modules += plan.plain.stock_layers.values()
    held += plan.add_hooks_of(modules)
    records = [record_of(found) for found in modules]
    for root in _living(record.root for record in records):
        if plan.graph.find(root) is None:
            plan.add(root)
    for optimizer in _living(optimizer for record in records for optimizer in record.optimizers):
        plan.add_optimizer(optimizer)
    plan.close()

    strays = [node for node in held if node in plan.tensors and _is_stray(plan, node)]
    strays = _without_memos(strays)
    blank = [node.path for node in strays if _is_constant_on_meta(node.value)]
    tensors = (node.value for node in plan.tensors)
    remembered = _remembered_devices(modules, itertools.chain(tensors, plan.plain.tensors()))
    with move_transaction(convert, plan) as transaction:
        own_move(transaction)
        unlisted = [layer for found in modules for layer in unlisted_layers(found).values()]
        for hidden in (*unlisted, *plan.hidden_modules(held)) if recurse else ():
            apply_to(hidden, transaction)
        transaction.carry(strays)
        for parameters, state in plan.states.items():
            if all(each is not None and transaction.has_carried(each) for each in parameters):
                transaction.carry(state)
    _update_devices(remembered, convert)
    if blank and method_behind(convert) == "to_empty":
        warn(
            f"to_empty left {listed(blank)} uninitialised, and no checkpoint holds constants. Compute them "
            'again now, or make them with device="cpu" while the model is built on meta.'
        )
    return plan


def _living(weak: Iterable[Callable[[], Any] | None]) -> list[Any]:
    found = (each() for each in weak if each is not None)
    return list({id(value): value for value in found if value is not None}.values())


def _is_stray(plan: MovePlan, node: Node) -> bool:
    return plan.tensors[node] is not MovePolicy.REGISTERED


def _without_memos(strays: list[Node]) -> list[Node]:
    """A remembered result moves in place. One with a graph cannot, and is forgotten instead."""
    kept, stuck = [], []
    for node in strays:
        memoisers = list(memoisers_above(node)) if node.memoised else []
        if any(map(is_global, memoisers)):
            stuck.append(node.path)
        elif memoisers and not node.value.is_leaf:
            for memoiser in memoisers:
                memoiser.cache_clear()
        else:
            kept.append(node)
    if stuck:
        warn(
            f"{listed(stuck)} stayed behind, in a cache that other models share. "
            "Give the memoised function the device as an argument."
        )
    return kept


def _is_constant_on_meta(tensor: Tensor) -> bool:
    return device_of(tensor).type == "meta" and not tensor.requires_grad


def _remembered_devices(modules: list[nn.Module], tensors: Iterable[Tensor]) -> list[tuple[nn.Module, str]]:
    """Each `self.device` that says where the model is now."""
    named = [
        (module, name)
        for module in modules
        for name in _DEVICE_ATTRIBUTES
        if type(vars(module).get(name)) in (str, torch.device)
    ]
    places = {device_of(tensor).type for tensor in tensors} if named else set()
    return [
        (module, name)
        for module, name in named
        if str(vars(module)[name]).partition(":")[0] in (places or {"cpu"})
    ]


def _update_devices(remembered: list[tuple[nn.Module, str]], convert: Convert) -> None:
    for module, name in remembered:
        old = vars(module)[name]
        before = torch.empty(0, device=old)
        if name not in ignored_names(module) and (after := convert(before).device) != before.device:
            vars(module)[name] = str(after) if type(old) is str else after
