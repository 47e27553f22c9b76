"""Which mixes of devices MPS refuses. Each of its kernels decides for itself, so CUDA's rules stand in."""

import re
from dataclasses import replace
from functools import partial

from torchstray.compat.operators import Operator
from torchstray.devices.mixing import cuda
from torchstray.devices.mixing.calls import Call, Refusal, Rule, Rulebook, Verdict
from torchstray.devices.mixing.functions import FUNCTIONS

_NOT_ALLOCATED = "Placeholder storage has not been allocated on MPS device!"
_LOOK_UPS = ("embedding", "index_select", "gather")
_TWO_DEVICES = "Expected all tensors to be on the same device, but found at least two devices, mps:0 and cpu!"


def _on_mps(rule: Rule, call: Call) -> Verdict:
    verdict = rule(call)
    if not isinstance(verdict, Refusal):
        return verdict
    if all(argument.is_cpu_scalar for argument in verdict.among if argument.on_cpu):
        return None
    if call.family in _LOOK_UPS:
        return replace(verdict, message=_NOT_ALLOCATED)
    if "wrapper_CUDA" in verdict.message:
        return replace(verdict, message=_TWO_DEVICES)
    return replace(verdict, message=re.sub(r"torch\.cuda\.(\w+)Tensor", r"MPS\1Type", verdict.message))


def _rule_for(operator: Operator) -> Rule | None:
    rule = cuda.RULEBOOK.rule_for(operator)
    return rule and partial(_on_mps, rule)


RULEBOOK = Rulebook(
    _rule_for,
    FUNCTIONS,
    cuda.RULEBOOK.check_out,
)
