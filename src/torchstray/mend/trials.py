"""Learning from example inputs which constants must stay on the CPU, and which need no cast.

Each trial moves or casts the model itself and calls it. All of that is undone afterwards.
"""

import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from torchstray.auditing import report_on
from torchstray.auditing.request import Request
from torchstray.auditing.trial_run import UnusableModelError
from torchstray.compat.backing import real_device
from torchstray.compat.conversion import Convert, apply_to, conversion_of
from torchstray.device_names import DEFAULT_DEVICE
from torchstray.devices.simulation import Simulation, active
from torchstray.diagnose.findings import first_line, format_location
from torchstray.mend.constants import Constant, Provenance, constants_in, could_be_lengths, decide
from torchstray.mend.module_tree import ModuleTree
from torchstray.mend.moving import moved_copy
from torchstray.state.arguments import Inputs
from torchstray.state.snapshot import preserved
from torchstray.state.walk import walk

# The second is for a model with an operation that has no half-precision kernel on the CPU.
_TRIAL_DTYPES = (torch.bfloat16, torch.float64)
_MOST_TRIALS = 64


def learn_from(model: nn.Module, inputs: Inputs) -> Iterator[str]:
    """Decide what stays on the CPU or uncast, and give a sentence for each thing that is still wrong."""
    tensors = (reference.value for reference in walk(model) if isinstance(reference.value, Tensor))
    if elsewhere := {real_device(tensor).type for tensor in tensors} - {"cpu"}:
        yield (
            f"the example inputs were not used, because {type(model).__name__} has tensors on "
            f"{', '.join(sorted(elsewhere))}. Call repair while it is on the CPU."
        )
        return
    trials = _Trials(model, inputs)
    decide(ModuleTree(model), "left", trials.must_stay_on_cpu())
    decide(ModuleTree(model), "uncast", trials.work_uncast())
    yield from _unmended(model, inputs)


def _unmended(model: nn.Module, inputs: Inputs) -> Iterator[str]:
    simulation = active()
    request = Request.checked(model, inputs, None, simulation.device if simulation else DEFAULT_DEVICE, None)
    try:
        report = report_on(replace(request, trains=False))
    except UnusableModelError as error:
        yield f"the repair could not be checked. {error}"
        return
    for finding in report.errors:
        where = f" ({format_location(finding.location)})" if finding.location else ""
        remedy = f"\nhelp: {finding.help}" if finding.help else ""
        yield f"repair cannot mend this {finding.rule}{where}: {finding.message}{remedy}"


@dataclass(frozen=True)
class _Outcome:
    provenance: Provenance
    error: Exception | None
    dtypes: tuple[torch.dtype, ...] = ()
    """Of the outputs."""


class _Trials:
    def __init__(self, model: nn.Module, inputs: Inputs) -> None:
        """Raises `ValueError` if the model cannot be called with these inputs at all."""
        self._model = model
        self._inputs = inputs
        self._constants = {constant: tensor for constant, _, tensor in constants_in(ModuleTree(model))}
        self._as_given = self._run("cpu")
        if error := self._as_given.error:
            raise ValueError(
                f"With these inputs, {type(model).__name__} fails on the CPU, so nothing was repaired. "
                f"{type(error).__name__}: {first_line(error)}"
            ) from error

    def must_stay_on_cpu(self) -> set[Constant]:
        """Leave behind what a call refuses on the device, unless another then refuses it on the CPU."""
        left: set[Constant] = set()
        must_move: set[Constant] = set()
        outer = active()
        kind, gpus = (outer.device, outer.gpus) if outer else (DEFAULT_DEVICE, 1)
        moves_lengths = True
        for _ in range(_MOST_TRIALS if self._as_given.provenance.used else 0):
            simulation = Simulation(kind, gpus=gpus)
            outcome = self._run(kind, left=left, simulation=simulation, moves_lengths=moves_lengths)
            if outcome.error is None:
                break
            if wrongly_left := outcome.provenance.refused_on_cpu & left:
                left -= wrongly_left
                must_move |= wrongly_left
            elif suspects := outcome.provenance.refused_on_device - left - must_move:
                left |= suspects
            elif moves_lengths:
                moves_lengths = False  # An input may have to stay on the CPU too.
            else:
                break
        return left

    def work_uncast(self) -> set[Constant]:
        """Those with which the model, once cast, runs and gives outputs of the same dtypes."""
        used = self._as_given.provenance.used
        candidates = [
            each for each, tensor in self._constants.items() if each in used and tensor.is_floating_point()
        ]
        for dtype in _TRIAL_DTYPES if candidates else ():
            all_cast = self._run("cpu", dtype)
            if all_cast.error is None:
                return _largest(candidates, self._gives(all_cast.dtypes, dtype))
            if self._run("cpu", dtype, uncast=candidates).error is None:
                return set(candidates)
        return set()

    def _gives(
        self, expected: tuple[torch.dtype, ...], dtype: torch.dtype
    ) -> Callable[[set[Constant]], bool]:
        def works(uncast: set[Constant]) -> bool:
            outcome = self._run("cpu", dtype, uncast=uncast)
            return outcome.error is None and outcome.dtypes == expected

        return works

    def _run(
        self,
        device: str,
        dtype: torch.dtype | None = None,
        *,
        left: Collection[Constant] = (),
        uncast: Collection[Constant] = (),
        simulation: Simulation | None = None,
        moves_lengths: bool = True,
    ) -> _Outcome:
        model, provenance = self._model, Provenance(())
        with ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.enter_context(preserved(model, [self._inputs.args, self._inputs.kwargs]))
            # The program's own observers should not hear of a trial.
            if simulation := simulation or _unobserved_simulation():
                stack.enter_context(simulation)
            tree = ModuleTree(model)
            decide(tree, "left", left)
            decide(tree, "uncast", uncast)
            del tree
            try:
                apply_to(model, conversion_of("to", device, dtype))
                args, kwargs = self._inputs_for(conversion_of("to", device, dtype), moves_lengths)
                provenance = Provenance(
                    (constant, tensor) for constant, _, tensor in constants_in(ModuleTree(model))
                )
                with provenance:
                    output = model(*args, **kwargs)
            except Exception as error:
                return _Outcome(provenance, error)
            tensors = (reference.value for reference in walk([output]) if isinstance(reference.value, Tensor))
            return _Outcome(provenance, None, tuple(tensor.dtype for tensor in tensors))

    def _inputs_for(self, convert: Convert, moves_lengths: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
        def convert_input(tensor: Tensor) -> Tensor:
            return convert(tensor) if moves_lengths or not could_be_lengths(tensor) else tensor

        return moved_copy((self._inputs.args, self._inputs.kwargs), convert_input)


def _unobserved_simulation() -> Simulation | None:
    outer = active()
    return outer and Simulation(outer.device, gpus=outer.gpus)


def _largest(candidates: list[Constant], works: Callable[[set[Constant]], bool]) -> set[Constant]:
    """Take in whole groups while they work, and halve those that do not."""
    kept: set[Constant] = set()
    groups = [candidates]
    for _ in range(_MOST_TRIALS):
        if not groups:
            break
        group = groups.pop(0)
        if works(kept.union(group)):
            kept.update(group)
        elif len(group) > 1:
            groups += [group[: len(group) // 2], group[len(group) // 2 :]]
    return kept
