"""`torchstray.repair`."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from torchstray.auditing import report_on
from torchstray.auditing.rehearsal import UnusableModelError
from torchstray.auditing.request import Inputs, Request, checked_optimizers
from torchstray.compat.backing import real_device
from torchstray.compat.modules import uncompiled
from torchstray.devices.simulation import active
from torchstray.diagnose.findings import format_location
from torchstray.mend import promotion
from torchstray.mend.constants import decide, evidently_for_the_cpu
from torchstray.mend.demotion import Computed
from torchstray.mend.failures import listed, warn
from torchstray.mend.homes import ModuleTree
from torchstray.mend.opaque import warn_of_opaque
from torchstray.mend.optimizers import add_to_optimizer, held_by
from torchstray.mend.overrides import install_overrides
from torchstray.mend.trials import Trials
from torchstray.state.snapshot import remember_references
from torchstray.state.walk import walk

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
        derived = mend(inner, optimizers, undo)
        problems = list(_learn_from(inner, inputs))
        if inputs is not None:
            gc.collect()  # The tracebacks of failed trials refer to the model, and to copies of its tensors.
        if derived and not problems:
            problems.append(_derived_once(derived))
        for problem in problems:
            warn(problem)
        warn_of_opaque(inner)
        undo.pop_all()
    return model


def mend(model: nn.Module, optimizers: tuple[Optimizer, ...], undo: ExitStack) -> list[str]:
    """All that needs no call of the model. Gives the paths of values derived once from a parameter."""
    remember_references(model, undo)
    household = ModuleTree(model)
    if promotion.take_over_class_members(household):
        household = ModuleTree(model)
    computed = Computed.of(household, set().union(*map(held_by, optimizers)))
    if computed.restore(model):
        household = ModuleTree(model)
    promotion.promote(household, undo)
    household = ModuleTree(model)
    install_overrides(household)
    add_to_optimizer(household, optimizers, undo)
    return computed.derived


def leave_evident_host_tensors(model: nn.Module) -> None:
    household = ModuleTree(model)
    decide(household, "left", evidently_for_the_cpu(household))


def _learn_from(model: nn.Module, inputs: Inputs | None) -> Iterator[str]:
    """Gives a sentence for each thing that is still wrong."""
    leave_evident_host_tensors(model)
    if inputs is None:
        return
    tensors = (holding.value for holding in walk(model) if isinstance(holding.value, Tensor))
    if elsewhere := {real_device(tensor).type for tensor in tensors} - {"cpu"}:
        yield (
            f"the example inputs were not used, because {type(model).__name__} has tensors on "
            f"{', '.join(sorted(elsewhere))}. Call repair while it is on the CPU."
        )
        return
    trials = Trials(model, inputs)
    decide(ModuleTree(model), "left", trials.must_stay_on_cpu())
    decide(ModuleTree(model), "uncast", trials.work_uncast())
    yield from _unmended(model, inputs)


def _unmended(model: nn.Module, inputs: Inputs) -> Iterator[str]:
    simulation = active()
    request = Request.checked(model, inputs, None, simulation.device if simulation else "cuda", None)
    try:
        report = report_on(replace(request, trains=False))
    except UnusableModelError as error:
        yield f"the repair could not be checked. {error}"
        return
    for finding in report.errors:
        where = f" ({format_location(finding.location)})" if finding.location else ""
        remedy = f"\nhelp: {finding.help}" if finding.help else ""
        yield f"repair cannot mend this {finding.rule}{where}: {finding.message}{remedy}"


def _derived_once(paths: list[str]) -> str:
    return (
        f"repair cannot mend {listed(paths)}: a value that was computed once from a parameter moves, "
        "but does not follow training.\nhelp: compute it in forward, or in a @property"
    )
