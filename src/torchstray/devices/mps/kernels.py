"""The operators that have no kernel for MPS, going by the declarations of the installed torch."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from typing import Any

from torchstray.compat.native_functions import declared_operators, dispatch_keys
from torchstray.compat.operators import describe
from torchstray.devices.events import Cause
from torchstray.devices.mps.fallback import VARIABLE, Fallback
from torchstray.devices.refusals.facts import family_named
from torchstray.devices.refusals.table import OperatorRule, OperatorTable

_NO_KERNEL = OperatorRule(
    error="NotImplementedError: The operator '{operator}' is not currently implemented for the MPS device.",
    cause=Cause.NO_KERNEL,
    reason=f"If Python is started with {VARIABLE}=1, torch runs all such operators on the CPU.",
)
_FALLS_BACK = (
    "The operator '{operator}' is not currently supported on the MPS backend and will fall back to run on "
    "the CPU. This may have performance implications."
)
_NEED_ONLY_SINGULAR_VALUES = (
    *("linalg_svdvals", "linalg_cond", "linalg_matrix_rank"),
    *("linalg_matrix_norm", "linalg_norm", "norm", "nuclear_norm"),
)
"""They call the kernel itself. Other functions call `linalg.svd`, which always falls back to the CPU."""
_PROVIDED_ELSEWHERE = frozenset({"embedding_renorm_", "native_group_norm_backward", "mvlgamma", "mvlgamma_"})
"""torch gives the first a fallback of its own and the second a kernel in Python. The rest need none."""


class MissingKernels(OperatorTable):
    def __init__(self) -> None:
        super().__init__({})
        self._fallback = Fallback()

    def rules_for(self, operator: Any, family: str) -> tuple[OperatorRule, ...]:
        described = describe(operator)
        rule = _rule_for(described.name) if described.namespace == "aten" else None
        if rule is None:
            return ()
        if line := self._fallback.late_line():
            reason = f"Line {line} sets {VARIABLE} too late: torch reads it once, when it is imported."
            return (replace(rule, reason=reason),)
        return (replace(rule, warning=_FALLS_BACK) if self._fallback.is_on else rule,)

    def concerns_node(self, name: str, dtypes: Iterable[str], is_deterministic: bool) -> bool:
        return name.lower().rstrip("0123456789") in _nodes_without_kernel()


@cache
def _rule_for(operator: str) -> OperatorRule | None:
    keys = dispatch_keys(operator)
    if "MPS" in keys or operator in _PROVIDED_ELSEWHERE:
        return None
    if any("Composite" in key for key in keys):
        return _NO_KERNEL if "CPU" not in keys and _wraps_missing_kernel(operator) else None
    if operator.startswith("_linalg_svd"):
        return replace(_NO_KERNEL, callers=_NEED_ONLY_SINGULAR_VALUES)
    # An operator that only the CPU has is mostly its own way to do what every device does.
    return replace(_NO_KERNEL, is_direct="CUDA" not in keys) if "CPU" in keys else None


def _wraps_missing_kernel(operator: str) -> bool:
    """As `logspace` does, which makes a tensor and hands it to `logspace.out`."""
    kernels = [name for name in _families()[family_named(operator)] if dispatch_keys(name) & {"CPU", "MPS"}]
    return bool(kernels) and all(_rule_for(name) == _NO_KERNEL for name in kernels)


@cache
def _families() -> dict[str, list[str]]:
    families = defaultdict(list)
    for name in declared_operators():
        families[family_named(name)].append(name)
    return families


@cache
def _nodes_without_kernel() -> frozenset[str]:
    """`gridsampler2dbackward`, which the node `GridSampler2DBackward0` shares with its operator."""
    names = (name for name in declared_operators() if "_backward" in name)
    rules = {name: _rule_for(name) for name in names}
    return frozenset(
        re.sub(r"_|\..*", "", name) for name, rule in rules.items() if rule and not rule.is_direct
    )
