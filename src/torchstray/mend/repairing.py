"""`torchstray.repair`."""

import gc
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from torchstray.compat.modules import uncompiled
from torchstray.mend.constants import decide, evidently_for_the_cpu
from torchstray.mend.failures import listed, warn
from torchstray.mend.module_tree import ModuleTree
from torchstray.mend.moving import warn_of_opaque
from torchstray.mend.overrides import install_overrides
from torchstray.mend.parameters import (
    GraphResults,
    add_to_optimizer,
    held_by,
    promote,
    take_over_class_members,
)
from torchstray.state.arguments import Inputs, checked_optimizers
from torchstray.state.snapshot import remember_references

Model = TypeVar("Model", bound=nn.Module)


def repair(
    model: Model,
    args: Sequence[Any] | Tensor | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
) -> Model:
    """Make every later `to`, `cuda`, `half` or `to_empty` carry all that `model` holds. Works in place.

    Hidden layers and trainable tensors join `parameters()`, `state_dict()`, `train()` and `eval()`, and
    `optimizer` gets them too and follows later moves. With example `args` or `kwargs`, what must stay on the
    CPU is left there, and constants that work uncast keep their precision. What cannot be mended is named in
    a warning. If the repair fails, nothing has changed.

    >>> model = nn.Module()
    >>> model.mask, model.heads = torch.ones(3), [nn.Linear(3, 1, bias=False)]
    >>> model = torchstray.repair(model).half()
    >>> model.mask.dtype, list(model.state_dict())
    (torch.float16, ['heads_0.weight'])
    """
    if not isinstance(model, nn.Module):
        hint = (
            ": use torchstray.move for other things" if not isinstance(model, type) else ": build one first"
        )
        raise TypeError(f"repair() takes a torch.nn.Module, not {type(model).__name__}{hint}")
    if "training" not in vars(inner := uncompiled(model)):
        raise ValueError(f"repair() was called before {type(model).__name__} called super().__init__()")
    inputs, optimizers = Inputs.checked(args, kwargs), checked_optimizers(optimizer)
    with ExitStack() as undo:
        derived = repair_structure(inner, optimizers, undo)
        leave_evident_host_tensors(inner)
        problems: list[str] = []
        if inputs is not None:
            from torchstray.mend.trials import learn_from  # Only this loads the simulator.

            problems += learn_from(inner, inputs)
            gc.collect()  # The tracebacks of failed trials refer to the model, and to copies of its tensors.
        if derived and not problems:
            problems.append(_derived_once(derived))
        for problem in problems:
            warn(problem)
        warn_of_opaque(inner)
        undo.pop_all()
    return model


def repair_structure(model: nn.Module, optimizers: tuple[Optimizer, ...], undo: ExitStack) -> list[str]:
    """All that needs no call of the model. Gives the paths of values derived once from a parameter."""
    remember_references(model, undo)
    tree = ModuleTree(model)
    if take_over_class_members(tree):
        tree = ModuleTree(model)
    results = GraphResults.of(tree, set().union(*map(held_by, optimizers)))
    if results.restore(model):
        tree = ModuleTree(model)
    promote(tree, undo)
    tree = ModuleTree(model)
    install_overrides(tree)
    add_to_optimizer(tree, optimizers, undo)
    return results.derived


def leave_evident_host_tensors(model: nn.Module) -> None:
    tree = ModuleTree(model)
    decide(tree, "left", evidently_for_the_cpu(tree))


def _derived_once(paths: list[str]) -> str:
    return (
        f"repair cannot mend {listed(paths)}: a value that was computed once from a parameter moves, "
        "but does not follow training.\nhelp: compute it in forward, or in a @property"
    )
