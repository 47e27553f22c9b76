"""What a device does with aten operators where it differs from the CPU, as data."""

import builtins
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from torchstray.devices.events import Cause
from torchstray.devices.refusals.facts import Facts

SCALAR_TYPES = {
    "bool": "Bool",
    "uint8": "Byte",
    "int8": "Char",
    "int16": "Short",
    "int32": "Int",
    "int64": "Long",
    "float16": "Half",
    "bfloat16": "BFloat16",
    "float32": "Float",
    "float64": "Double",
    "complex32": "ComplexHalf",
    "complex64": "ComplexFloat",
    "complex128": "ComplexDouble",
}
"""How torch's errors spell dtypes."""


@dataclass(frozen=True, kw_only=True)
class OperatorRule:
    """The calls of one family of operators that get one verdict."""

    error: str | None = None
    """Such as "RuntimeError: no kernel for {dtype} in {operator}". None if only the CPU lacks the kernel."""
    cause: Cause = Cause.DTYPE
    reason: str = ""
    """What the error does not say, as whole sentences."""
    warning: str = ""
    """If it is given, the device warns with it and runs the call on the CPU."""
    dtypes: tuple[str, ...] = ()
    """Each is a value of the fact `dtypes`. Empty for any."""
    when: Mapping[str, str | int | bool] = field(default_factory=dict)
    """Other facts that must hold. A kernel takes empty operands unless `is_empty` is among them."""
    is_deterministic: bool = False
    """Whether it holds only under `torch.use_deterministic_algorithms`."""
    is_direct: bool = False
    """Whether it holds only if the program calls the operator by its name. The CPU's own kernels may call it
    for a function that the device does in another way."""
    callers: tuple[str, ...] = ()
    """The names of the only functions in whose calls it holds. Empty for any."""
    nodes: tuple[str, ...] = ()
    """The names of the autograd nodes whose backward makes such a call."""

    def holds_in(self, function: str, family: str) -> bool:
        """`function` is the name that the program called, and is empty in a backward pass."""
        if self.is_direct:
            return function.removesuffix("_") == family.rpartition("::")[2]
        return not self.callers or function in self.callers

    def concerns(self, dtypes: object, is_deterministic: bool) -> bool:
        return (is_deterministic or not self.is_deterministic) and (not self.dtypes or dtypes in self.dtypes)

    def holds_for(self, facts: Facts) -> bool:
        if (
            self.error
            and facts["is_empty"]
            and self.cause is not Cause.NO_KERNEL
            and "is_empty" not in self.when
        ):
            return False
        return all(facts.get(name) == value for name, value in self.when.items())

    def error_for(self, operator: str, facts: Facts) -> Exception:
        kind, _, text = str(self.error).partition(": ")
        dtype = str(facts["dtypes"]).partition(" ")[0]
        text = text.replace("{dtype}", SCALAR_TYPES.get(dtype, dtype)).replace("{operator}", operator)
        error: Exception = getattr(builtins, kind, RuntimeError)(text)
        return error


class OperatorTable:
    """The rules of one device. Override `rules_for` if they are computed and not listed.

    >>> no_eig = OperatorRule(error="NotImplementedError: no {operator}", cause=Cause.NO_KERNEL)
    >>> table = OperatorTable({"linalg_eig": [no_eig]})
    """

    def __init__(
        self, rules: Mapping[str, Iterable[OperatorRule]], functions: Iterable[str] | None = None
    ) -> None:
        self._rules = {family: tuple(listed) for family, listed in rules.items()}
        self.functions = None if functions is None else frozenset(functions)
        """The names of the only functions that can meet a rule with operands of 32 or 64 bits of floating
        point outside deterministic mode, if that is known. Other such calls are then never looked at."""
        self._by_node: dict[str, list[OperatorRule]] = {}
        for rule in (rule for listed in self._rules.values() for rule in listed):
            for node in rule.nodes:
                self._by_node.setdefault(node, []).append(rule)

    @classmethod
    def from_json(cls, text: str, capability: str) -> Self:
        """The rules that hold for a compute capability such as "8.0"."""
        stored = json.loads(text)
        rules = {
            family: [_rule(**rule) for rule in listed if capability in rule.get("capabilities", [capability])]
            for family, listed in stored["operators"].items()
        }
        return cls(rules, stored["functions"])

    def rules_for(self, operator: Any, family: str) -> tuple[OperatorRule, ...]:
        """For an `OpOverload`, and its `family_of`."""
        return self._rules.get(family, ())

    def concerns_node(self, name: str, dtypes: Iterable[str], is_deterministic: bool) -> bool:
        """Whether a rule may hold in the backward pass of this node, if its forward had one of `dtypes`."""
        return any(
            (is_deterministic or not rule.is_deterministic)
            and (not rule.dtypes or any(listed.partition(" ")[0] in dtypes for listed in rule.dtypes))
            for rule in self._by_node.get(name, ())
        )


def _rule(*, cause: str = Cause.DTYPE, capabilities: object = None, **fields: Any) -> OperatorRule:
    fields |= {name: tuple(value) for name, value in fields.items() if isinstance(value, list)}
    return OperatorRule(cause=Cause(cause), **fields)
