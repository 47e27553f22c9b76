"""Which mixes XLA refuses.

XLA has no common check. Each of its kernels uploads some arguments and insists on others, and an operator
that has no kernel runs on the CPU and leaves its result where its first argument is. So the rules are
measured: measured.json says, for each operator and argument, what real torch-xla does when that argument
alone is on the CPU. An outcome is the error, or else where the result is. `make record-xla` writes the table.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.resources import files
from string import Template
from typing import Any

from torch.nn import functional as F

from torchstray.compat.operators import Operator, convolves_with_mkldnn
from torchstray.devices.mixing.calls import (
    Acceptance,
    Argument,
    Call,
    FunctionRule,
    Refusal,
    Rule,
    Rulebook,
    Verdict,
    accept,
    agree,
    family_of,
    follow_first,
)
from torchstray.devices.mixing.cuda_checks import convolution_types
from torchstray.devices.mixing.functions import FUNCTIONS
from torchstray.state.tags import CPU

_ERRORS = {error.__name__: error for error in (NotImplementedError, IndexError, ValueError, TypeError)}
_OLDEST_TYPES = ("Byte", "Char", "Short", "Int", "Long", "Half", "Float", "Double")
_BLOCK_DIAG = (
    "Input tensors must all be on the same device. Input 0 is on device {0} and input {at} is on device {1}."
)
_STATISTICS = ("running_mean", "running_var")


@dataclass(frozen=True)
class _Measured:
    outcomes: Mapping[str, str]

    def __call__(self, call: Call) -> Verdict:
        left_behind = {argument: self._outcome(argument) for argument in call.arguments if argument.on_cpu}
        refused = [a for a, outcome in left_behind.items() if outcome not in ("accelerator", "cpu")]
        if refused:
            return _refusal(left_behind[refused[0]], refused)
        if "cpu" in left_behind.values():
            return Acceptance(CPU)
        return Acceptance(cut_off=tuple(argument for argument in left_behind if argument.tensor.dim()))

    def _outcome(self, argument: Argument) -> str:
        """What was not measured is accepted."""
        return self.outcomes.get(
            argument.name if argument.tensor.dim() else f"{argument.name} 0-dim", "accelerator"
        )


def _refusal(outcome: str, refused: Sequence[Argument]) -> Refusal:
    text = Template(outcome).safe_substitute(type=_type_name(refused[0]), position=refused[0].position)
    error, _, message = text.partition(": ")
    return Refusal(message, tuple(refused), _ERRORS.get(error, RuntimeError))


def _type_name(argument: Argument) -> str:
    """C++'s name for a tensor's type, which torch translates only for the oldest CPU types."""
    name = argument.tensor.type()
    scalar = name.removeprefix("torch.").removesuffix("Tensor")
    return (
        name if argument.on_cpu and scalar in _OLDEST_TYPES else f"{argument.device.type.upper()}{scalar}Type"
    )


def _all_on_xla(call: Call) -> Refusal:
    refused = [argument for argument in call.arguments if argument.on_cpu]
    return _refusal("RuntimeError: Expected XLA tensor. Got: $type", refused)


def _addmm(call: Call) -> Verdict:
    """Its kernel cannot scale, so a call with `alpha` or `beta` runs on the CPU."""
    is_plain = call.values.get("alpha", 1) == call.values.get("beta", 1) == 1
    inputs = call.without("out")
    return _all_on_xla(inputs) if is_plain and inputs.is_mixed else follow_first(call)


def _layer_norm(call: Call) -> Verdict:
    """A weight and a bias together are applied by `addcmul`. Either alone is applied by `*` or `+`."""
    return _all_on_xla(call) if call.get("weight") and call.get("bias") else _measured()[call.name](call)


def _linear(call: Call) -> Verdict:
    """On XLA, a linear layer adds its bias with `+` unless its input is a matrix."""
    source = call.get("input")
    return _only_left_behind("bias", call) if source and source.tensor.dim() != 2 else None


def _only_left_behind(name: str, call: Call) -> Verdict:
    return (
        accept(call) if [argument.name for argument in call.arguments if argument.on_cpu] == [name] else None
    )


def _batch_norm(call: Call) -> Verdict:
    """The running statistics are uploaded, and it is the copies that are updated."""
    verdict = _measured()["native_batch_norm"](call)
    if not isinstance(verdict, Acceptance):
        return verdict
    return replace(verdict, unwritten=tuple(a.name for a in call.only(*_STATISTICS).arguments if a.on_cpu))


def _convolution(call: Call) -> Verdict:
    """The input's device chooses the kernel."""
    source = call.get("input")
    if source is None or not source.on_cpu:
        return _measured()["convolution"](call)
    if not convolves_with_mkldnn(call.values):
        return Acceptance(CPU)
    other = next(argument for argument in call.arguments if not argument.on_cpu)
    return convolution_types(call, source, other, _type_name(source), _type_name(other))


_BY_FAMILY: dict[str, Rule] = {
    "copy": follow_first,
    # `cpu[0] = scalar` is a copy on XLA, but reaches the simulation as a fill.
    "fill": follow_first,
    "native_layer_norm": _layer_norm,
    "native_batch_norm": _batch_norm,
    "convolution": _convolution,
    "addmm": _addmm,
    "block_diag": agree(message=_BLOCK_DIAG),
}


@cache
def _measured() -> dict[str, Rule]:
    table = json.loads(files(__package__).joinpath("measured.json").read_text("utf-8"))
    return {
        operator: _Measured({argument: table["outcomes"][number] for argument, number in row.items()})
        for operator, row in table["operators"].items()
    }


def _rule_for(operator: Operator) -> Rule | None:
    if operator.namespace != "aten":
        return accept
    rule = _BY_FAMILY.get(family_of(operator.name)) or _measured().get(operator.name)
    return rule or (None if operator.composite and not operator.name.startswith("_foreach_") else accept)


_ATTENTION = ("query", "key", "value", "embed_dim_to_check", "num_heads", "in_proj_weight", "in_proj_bias")
_FUNCTIONS: dict[Callable[..., Any], FunctionRule] = {
    F.linear: FunctionRule(("input", "weight", "bias"), _linear),
    F.multi_head_attention_forward: FunctionRule(_ATTENTION, partial(_only_left_behind, "in_proj_bias")),
}

RULEBOOK = Rulebook(_rule_for, FUNCTIONS | _FUNCTIONS)
