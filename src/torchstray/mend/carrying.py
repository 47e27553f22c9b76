"""Moving a module together with all that it holds."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from torchstray.compat.conversion import Convert, apply_to, method_behind, parameters_left_in_place
from torchstray.mend.failures import listed, warn
from torchstray.mend.record import record_of
from torchstray.mend.relocation import MoveTransaction
from torchstray.mend.routine import PlainTensors
from torchstray.mend.survey import MovePlan, is_global, memoisers_above
from torchstray.mend.treatment import MovePolicy
from torchstray.state.contents import unlisted_layers
from torchstray.state.holding import Reference
from torchstray.state.ignoring import ignored_names
from torchstray.state.references import Node
from torchstray.state.tags import device_of

_DEVICE_ATTRIBUTES = ("device", "_device", "dev")


def carry(
    module: nn.Module, convert: Convert, own_move: Callable[[Convert], object], recurse: bool = True
) -> MovePlan:
    """Run `own_move`, which converts what is registered, and then convert everything else.

    The class's code goes first, so an `_apply` that holds a tensor back, or carries one itself, is honoured.
    """
    survey = MovePlan(PlainTensors(module) if recurse else None)
    held = survey.add(module) if recurse else survey.add(module, _is_no_module)
    modules = [node.value for node in held if node in survey.modules] if recurse else [module]
    modules += survey.routine.stock_layers.values()
    records = [record_of(found) for found in modules]
    for root in _living(record.root for record in records):
        if survey.references.find(root) is None:
            survey.add(root)
    for optimizer in _living(optimizer for record in records for optimizer in record.optimizers):
        survey.add_state_of(optimizer)
    survey.close()

    strays = [node for node in held if node in survey.tensors and _is_stray(survey, node)]
    strays = _without_memos(strays)
    blank = [node.path for node in strays if _is_constant_on_meta(node.value)]
    tensors = (node.value for node in survey.tensors)
    remembered = _remembered_devices(modules, itertools.chain(tensors, survey.routine.tensors()))
    with relocating(convert, survey) as relocation:
        own_move(relocation)
        unlisted = [layer for found in modules for layer in unlisted_layers(found).values()]
        for hidden in (*unlisted, *survey.hidden_modules(held)) if recurse else ():
            apply_to(hidden, relocation)
        relocation.carry(strays)
        for parameter, state in survey.states.items():
            if parameter is not None and relocation.has_carried(parameter):
                relocation.carry(state)
    _update_devices(remembered, convert)
    if blank and method_behind(convert) == "to_empty":
        warn(
            f"to_empty left {listed(blank)} uninitialised, and no checkpoint holds constants. Compute them "
            'again now, or make them with device="cpu" while the model is built on meta.'
        )
    return survey


@contextmanager
def relocating(convert: Convert, survey: MovePlan, copies: bool = False) -> Iterator[MoveTransaction]:
    """A move that is undone if it fails, and that reports what it could not write."""
    relocation = MoveTransaction(convert, survey, copies)
    try:
        with parameters_left_in_place():
            yield relocation
    except BaseException as error:
        relocation.rollback(error)
        raise
    if refused := relocation.writer.refused:
        warn(
            f"{listed(node.path for node in refused)} stayed behind, in a place that cannot be written. "
            "Keep it in an attribute, a list or a dict."
        )


def _is_no_module(holding: Reference) -> bool:
    return not issubclass(type(holding.value), nn.Module)


def _living(references: Iterable[Callable[[], Any] | None]) -> list[Any]:
    found = (reference() for reference in references if reference is not None)
    return list({id(value): value for value in found if value is not None}.values())


def _is_stray(survey: MovePlan, node: Node) -> bool:
    return survey.tensors[node] is not MovePolicy.REGISTERED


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
