"""`torchstray.move`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from torch import Tensor, nn, optim

from torchstray.compat.conversion import APPLY, Convert, conversion_of
from torchstray.mend.carrying import relocating
from torchstray.mend.homes import ModuleTree
from torchstray.mend.members import is_module
from torchstray.mend.opaque import warn_of_opaque
from torchstray.mend.overrides import bypassing_moves, install
from torchstray.mend.survey import MovePlan
from torchstray.state.holding import Reference
from torchstray.state.references import Node

Thing = TypeVar("Thing")


def move(thing: Thing, /, *args: Any, **kwargs: Any) -> Thing:
    """Move `thing` and every tensor in it. The other arguments are those of `.to()`.

    A module moves in place with all its strays, and so does an optimizer's state. For anything else, such as
    a batch, a distribution or a transform, the result is a moved copy of the same types, through which
    gradients flow. What was shared stays shared, and integer tensors keep their dtype.
    """
    always_copies = kwargs.pop("copy", False)
    convert = conversion_of("to", *args, **kwargs)
    if isinstance(thing, nn.Module):
        with carrying_strays(thing):
            thing.to(*args, **kwargs)
    elif isinstance(thing, optim.Optimizer):
        _move_state(thing, convert)
    else:
        survey = _survey_of_copy(thing)
        for module in [node.value for node in survey.modules]:
            move(module, *args, **kwargs)
        for optimizer in _optimizers_in(thing):
            _move_state(optimizer, convert)
        thing = _moved_copy(survey, _copying(convert) if always_copies else convert)
    warn_of_opaque(thing)
    return thing


@contextmanager
def carrying_strays(model: nn.Module) -> Iterator[None]:
    """For a while, the model's ordinary moves carry everything. Nothing gets registered."""
    wanted = [(module, [APPLY, *bypassing_moves(module)]) for module in _modules_that_move_alone(model)]
    lent = [(module, [name for name in names if name not in vars(module)]) for module, names in wanted]
    try:
        for module, names in lent:
            install(module, names)
        yield
    finally:
        for module, names in lent:
            for name in names:
                vars(module).pop(name, None)


def _modules_that_move_alone(model: nn.Module) -> list[nn.Module]:
    """An override of `to` may move each layer by itself."""
    return [model] if type(model).to is nn.Module.to else ModuleTree(model).modules


def moved_copy(thing: Thing, convert: Convert) -> Thing:
    """With every tensor converted, and any module in it left as it is."""
    moved: Thing = _moved_copy(_survey_of_copy(thing), convert)
    return moved


def _survey_of_copy(thing: object) -> MovePlan:
    survey = MovePlan()
    survey.close(copied=survey.add(thing, _is_no_module))
    return survey


def _is_no_module(holding: Reference) -> bool:
    return not is_module(holding.value)


def _moved_copy(survey: MovePlan, convert: Convert) -> Any:
    root: Node = next(iter(survey.references))
    for node in survey.tensors:
        node.borrowed = True
    with relocating(convert, survey, copies=True) as relocation:
        relocation.carry(survey.tensors)
    return root.value


def _optimizers_in(thing: object) -> list[optim.Optimizer]:
    """The walk passes over optimizers, and people write `move((model, optimizer), device)`."""
    items = thing.values() if isinstance(thing, dict) else thing if isinstance(thing, list | tuple) else ()
    return [item for item in items if isinstance(item, optim.Optimizer)]


def _move_state(optimizer: optim.Optimizer, convert: Convert) -> None:
    survey = MovePlan()
    survey.add_state_of(optimizer)
    survey.close()
    with relocating(convert, survey) as relocation:
        relocation.carry(survey.tensors)


def _copying(convert: Convert) -> Convert:
    def convert_and_copy(tensor: Tensor) -> Tensor:
        result = convert(tensor)
        return result.clone() if result is tensor else result

    return convert_and_copy
