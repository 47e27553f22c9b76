"""A call, the ways to spread its operands over devices, and what comes of each."""

import copy
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchstray.device_names import BACKENDS
from torchstray.devices.placement import tensors_in
from torchstray.selfcheck.outcomes import describe_error, is_ok

# A placement has one of these letters for each operand.
DEVICES = {kind: {"c": "cpu", "d": f"{kind}:0"} for kind in BACKENDS}
DEVICES["cuda"]["e"] = "cuda:1"
_MOST_VARIED = 6


@dataclass(frozen=True)
class MixTrial:
    key: str
    """The same in every version of torch that has this trial."""
    operands: Sequence[torch.Tensor | torch.nn.Module]
    call: Callable[[list[Any]], Any]

    def run(self, devices: Sequence[str]) -> Any:
        moved = [_copy_to(operand, device) for operand, device in zip(self.operands, devices, strict=True)]
        torch.manual_seed(0)
        with warnings.catch_warnings(action="ignore"):
            return self.call(moved)

    def differentiated(self) -> "MixTrial":
        """The same call, whose result is the gradient of each operand that can have one."""

        def call(operands: list[Any]) -> Any:
            leaves = [
                tensor.requires_grad_() for tensor in tensors_of(operands) if tensor.is_floating_point()
            ]
            outputs = [output.sum() for output in tensors_of(self.call(operands)) if output.requires_grad]
            return torch.autograd.grad(outputs, leaves, allow_unused=True)

        return MixTrial(self.key, self.operands, call)

    @property
    def unmixed(self) -> str:
        return "d" * len(self.operands)

    def placements(self, kind: str) -> list[str]:
        """Each operand in turn is the odd one out: left behind, moved alone, or on a second GPU."""
        count = len(self.operands)
        pairs = [("c", "d"), ("d", "c"), *([("e", "d")] if "e" in DEVICES[kind] else [])]
        spread = (
            rest * at + odd + rest * (count - at - 1)
            for odd, rest in pairs
            for at in range(min(count, _MOST_VARIED))
        )
        return list(dict.fromkeys(spread))


def attempt(trial: MixTrial, kind: str, placement: str) -> tuple[str, Any]:
    """The outcome, as `ok DEVICE` or the first line of the error, and the result."""
    try:
        result = trial.run([DEVICES[kind][letter] for letter in placement])
    except Exception as error:
        return describe_error(error), None
    return " ".join(["ok", *dict.fromkeys(str(tensor.device) for tensor in tensors_of(result))]), result


def attempt_on_cpu(trial: MixTrial) -> tuple[str, Any]:
    return attempt(trial, "cuda", "c" * len(trial.operands))


def is_telling(outcome: str | None, control: str | None) -> bool:
    """A crash says nothing about devices. Nor does any other error, if the call fails on one device too."""
    if outcome is None or is_ok(outcome):
        return outcome is not None
    return (control is not None and is_ok(control)) or (outcome != control and "device" in outcome.lower())


def tensors_of(result: Any) -> list[torch.Tensor]:
    return tensors_in(result.values() if isinstance(result, dict) else [result])


def _copy_to(operand: torch.Tensor | torch.nn.Module, device: str) -> Any:
    if isinstance(operand, torch.nn.Module):
        return copy.deepcopy(operand).to(device)
    return operand.detach().clone().to(device).requires_grad_(operand.requires_grad)
