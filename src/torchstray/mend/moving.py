"""`torchstray.move`, and the warning about tensors that no move can reach."""

import gc
import sys
import types
from collections.abc import Iterable, Iterator, MappingView
from contextlib import contextmanager
from typing import Any, TypeVar

from torch import Tensor, nn, optim

from torchstray.compat.conversion import APPLY, Convert, conversion_of
from torchstray.mend.failures import listed, warn
from torchstray.mend.module_tree import ModuleTree
from torchstray.mend.overrides import bypassing_moves, install
from torchstray.mend.plan import MovePlan
from torchstray.mend.policy import MovePolicy, Policies, is_no_module, is_tensor
from torchstray.mend.storage_groups import memory_key
from torchstray.mend.ties import mark_tied
from torchstray.mend.transaction import move_transaction
from torchstray.state.copies import is_built_in_iterator
from torchstray.state.object_graph import Node
from torchstray.state.walk import Walk, is_state, walk

Thing = TypeVar("Thing")
_SEE_THROUGH = (Iterator, MappingView, list, tuple, dict, set, frozenset, types.CellType)
_MOST_LOOKED_AT = 10_000


def move(thing: Thing, /, *args: Any, **kwargs: Any) -> Thing:
    """Move `thing` and every tensor in it. The other arguments are those of `.to()`.

    A module moves in place with all its strays, and so does an optimizer. For anything else, such as
    a batch, a distribution or a transform, the result is a moved copy of the same types, through which
    gradients flow. What was shared stays shared, and integer tensors keep their dtype.

    >>> batch = {"image": torch.ones(2, 3), "labels": [torch.tensor([0, 1])]}
    >>> batch = torchstray.move(batch, torch.float16)
    >>> batch["image"].dtype, batch["labels"][0].dtype
    (torch.float16, torch.int64)
    """
    always_copies = kwargs.pop("copy", False)
    convert = conversion_of("to", *args, **kwargs)
    if isinstance(thing, nn.Module):
        with carrying_strays(thing):
            thing.to(*args, **kwargs)
    elif isinstance(thing, optim.Optimizer):
        _move_state(thing, convert)
    else:
        plan = _plan_of_copy(thing)
        if not always_copies:
            _mark_ties(plan)
        for module in [node.value for node in plan.modules]:
            move(module, *args, **kwargs)
        for optimizer in _optimizers_in(thing):
            _move_state(optimizer, convert)
        thing = _moved_copy(plan, _copying(convert) if always_copies else convert)
    warn_of_opaque(thing)
    return thing


@contextmanager
def carrying_strays(model: nn.Module) -> Iterator[None]:
    """For a while, the model's ordinary moves carry everything. Nothing gets registered."""
    wanted = [(module, [APPLY, *bypassing_moves(module)]) for module in _modules_that_move_alone(model)]
    added = [(module, [name for name in names if name not in vars(module)]) for module, names in wanted]
    try:
        for module, names in added:
            install(module, names)
        yield
    finally:
        for module, names in added:
            for name in names:
                vars(module).pop(name, None)


def _modules_that_move_alone(model: nn.Module) -> list[nn.Module]:
    """An override of `to` may move each layer by itself."""
    return [model] if type(model).to is nn.Module.to else ModuleTree(model).modules


def moved_copy(thing: Thing, convert: Convert) -> Thing:
    """With every tensor converted, and any module in it left as it is."""
    moved: Thing = _moved_copy(_plan_of_copy(thing), convert)
    return moved


def _plan_of_copy(thing: object) -> MovePlan:
    plan = MovePlan()
    plan.close(copied=plan.add(thing, is_no_module))
    return plan


def _mark_ties(plan: MovePlan) -> None:
    """The modules in a container move one by one, and may share memory with each other or with the rest."""
    parts = [[each.value for each in walk(node.value) if is_tensor(each.value)] for node in plan.modules]
    first_users: dict[object, int] = {}
    for number, tensors in enumerate([*parts, [node.value for node in plan.tensors]] if parts else []):
        for tensor in tensors:
            if (key := memory_key(tensor)) and first_users.setdefault(key, number) != number:
                mark_tied(tensor)


def _moved_copy(plan: MovePlan, convert: Convert) -> Any:
    root: Node = next(iter(plan.graph))
    for node in plan.tensors:
        node.copy_on_write = True
    with move_transaction(convert, plan, copies=True) as transaction:
        transaction.carry(plan.tensors)
    return root.value


def _optimizers_in(thing: object) -> list[optim.Optimizer]:
    """The walk passes over optimizers, and people write `move((model, optimizer), device)`."""
    items = thing.values() if isinstance(thing, dict) else thing if isinstance(thing, list | tuple) else ()
    return [item for item in items if isinstance(item, optim.Optimizer)]


def _move_state(optimizer: optim.Optimizer, convert: Convert) -> None:
    plan = MovePlan()
    plan.add_optimizer(optimizer)
    plan.close()
    with move_transaction(convert, plan) as transaction:
        transaction.carry(plan.tensors)


def _copying(convert: Convert) -> Convert:
    def convert_and_copy(tensor: Tensor) -> Tensor:
        result = convert(tensor)
        return result.clone() if result is tensor else result

    return convert_and_copy


def warn_of_opaque(root: object) -> None:
    if paths := opaque_paths(root):
        warn(
            f"the tensors in {listed(paths)} cannot be written, so no move carries them. "
            "Keep them in a list, or say that they should stay with torchstray.ignore."
        )


def opaque_paths(root: object) -> list[str]:
    policies = Policies()
    return [
        reference.path or type(root).__name__
        for reference in Walk(root, policies.enters)
        if _is_opaque(reference.value)
        and policies.of(reference) is not MovePolicy.LEFT
        and _hides_state(reference.value)
    ]


def _is_opaque(value: object) -> bool:
    is_view = type(value).__module__ == "builtins" and issubclass(type(value), MappingView)
    return is_view or is_built_in_iterator(value) or _is_array_of_objects(value)


def _is_array_of_objects(value: Any) -> bool:
    return type(value) is getattr(sys.modules.get("numpy"), "ndarray", None) and value.dtype.hasobject


def _hides_state(value: Any) -> bool:
    seen, pending = {id(value)}, [value]
    while pending and len(seen) < _MOST_LOOKED_AT:
        for held in _referents(pending.pop()):
            if is_tensor(held) or (is_state(held) and type(value) is not types.GeneratorType):
                return True
            if id(held) not in seen and issubclass(type(held), _SEE_THROUGH):
                seen.add(id(held))
                pending.append(held)
    return False


def _referents(value: Any) -> Iterable[object]:
    return value.ravel().tolist() if _is_array_of_objects(value) else gc.get_referents(value)
