"""The words in which a device's rules are written: a call, its arguments, and a verdict."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torchstray.compat.operators import Operator, SchemaArgument
from torchstray.state.tags import CPU


@dataclass(frozen=True, eq=False)
class Argument:
    """A tensor in a call, whose device is known."""

    formal: SchemaArgument
    position: int | None
    """Its index, if it was passed in a list."""
    tensor: Tensor
    device: torch.device
    origins: frozenset[int]
    """Which of the caller's operands put it on that device."""

    @property
    def name(self) -> str:
        return self.formal.name

    @property
    def on_cpu(self) -> bool:
        return self.device == CPU

    @property
    def is_cpu_scalar(self) -> bool:
        """Whether it can reach a kernel by value, like a Python number."""
        return self.on_cpu and self.tensor.dim() == 0 and not self.formal.written


@dataclass(frozen=True)
class Call:
    """A call of an operator or a function. Tensors whose device is unknown are not among its arguments."""

    name: str
    arguments: tuple[Argument, ...]
    values: Mapping[str, Any]
    """Everything that was passed, by name."""

    @property
    def family(self) -> str:
        return family_of(self.name)

    @property
    def is_mixed(self) -> bool:
        return len({argument.device for argument in self.arguments}) > 1

    @property
    def device(self) -> torch.device:
        """The first accelerator among the arguments, which is where the dispatcher sends the call."""
        return next((argument.device for argument in self.arguments if not argument.on_cpu), CPU)

    def get(self, name: str) -> Argument | None:
        return next((argument for argument in self.arguments if argument.name == name), None)

    def only(self, *names: str) -> "Call":
        """The call with just these arguments, in this order."""
        return self.having(argument for name in names for argument in self.arguments if argument.name == name)

    def without(self, *names: str) -> "Call":
        return self.having(argument for argument in self.arguments if argument.name not in names)

    def having(self, arguments: Iterable[Argument]) -> "Call":
        return replace(self, arguments=tuple(arguments))


@dataclass(frozen=True)
class Refusal:
    message: str
    among: tuple[Argument, ...]
    """The arguments that have to agree. Those that may stay where they are do not belong here."""
    error: type[Exception] = RuntimeError


@dataclass(frozen=True)
class Acceptance:
    """The call runs. A rule that has no objection and nothing to add gives None instead."""

    device: torch.device | None = None
    """Where the result is, if not on the accelerator."""
    unwritten: tuple[str, ...] = ()
    """Arguments that the device copies, so that what it writes to them is lost."""
    cut_off: tuple[Argument, ...] = ()
    """Arguments whose gradients backward computes on the wrong device, and then refuses."""


Verdict = Refusal | Acceptance | None
Rule = Callable[[Call], Verdict]


@dataclass(frozen=True)
class FunctionRule:
    """The rule of a function that looks at devices before it calls any operator.

    If it gives no verdict, the operators that the function calls are judged as usual.
    """

    parameters: tuple[str, ...]
    rule: Rule


@dataclass(frozen=True)
class Rulebook:
    rule_for: Callable[[Operator], Rule | None]
    """None for an operator that the device builds from others, which are then judged one by one."""
    functions: Mapping[Callable[..., Any], FunctionRule]
    check_out: Rule | None = None
    """Has the last word on a function called with `out=`, if none of its operators objected."""


def family_of(operator: str) -> str:
    """`add` for `add.Tensor`, `add_.Tensor`, `add.out` and `_foreach_add_.List`."""
    name = operator.partition(".")[0].removeprefix("_foreach_")
    return name if name.endswith("__") else name.removesuffix("_")


def accept(call: Call) -> Acceptance:
    """The rule of a call that takes its arguments from anywhere."""
    return Acceptance()


def follow_first(call: Call) -> Acceptance:
    """The rule of a call that runs where its first argument is, and fetches what it needs of the others."""
    return Acceptance(call.arguments[0].device)


def agree(*names: str, message: str) -> Callable[[Call], Refusal | None]:
    """These arguments, or all if none is named, are on one device.

    In `message`, `{name}` is that argument's device, `{0}` the first one's, `{1}` the first device that
    differs from it, and `{at}` the position of the argument that is there.
    """

    def rule(call: Call) -> Refusal | None:
        among = (call.only(*names) if names else call).arguments
        for at, odd in enumerate(among):
            if odd.device != among[0].device:
                devices = dict.fromkeys(names, among[0].device) | {a.name: a.device for a in call.arguments}
                return Refusal(message.format(among[0].device, odd.device, at=at, **devices), among)
        return None

    return rule


def first_of(*rules: Rule) -> Rule:
    """Checks that run one after the other."""
    return lambda call: next(filter(None, (rule(call) for rule in rules)), None)
