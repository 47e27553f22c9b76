"""Runs one mixed call, and holds each operator in it against the device's rules."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from torchstray.compat.operators import OperatorMode, SchemaArgument, describe, takes_functions
from torchstray.devices.backend import Backend
from torchstray.devices.events import Mismatch, Operand
from torchstray.devices.mixing.backward import refuse_gradient
from torchstray.devices.mixing.calls import Acceptance, Argument, Call, FunctionRule, Refusal, Rule, Rulebook
from torchstray.devices.mixing.intended_device import intended_device
from torchstray.devices.mixing.operand_devices import OperandDevices, numbered_tensors
from torchstray.devices.mixing.shortcuts import plainly_accepted
from torchstray.state import tags
from torchstray.state.tags import CPU


def run_mixed_call(
    backend: Backend,
    func: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    operands: Sequence[Operand],
    refuse: Callable[[Mismatch], None],
) -> tuple[Any, torch.device]:
    """Run a call whose operands are on different devices, and give its result and that result's device.

    `refuse` is told of the first thing that the real device would refuse, which on XLA can be as late as
    backward. If it returns, the call goes on as if the operands had been moved. The call runs only once.
    """
    if device := plainly_accepted(func, args, operands):
        return func(*args, **kwargs), device
    if takes_functions(func):
        return func(*args, **kwargs), _first_accelerator(operands)
    mode = _DeviceCheckMode(
        _rulebook(backend.mixing_rules), getattr(func, "__name__", repr(func)), operands, refuse
    )
    return mode.run(func, args, kwargs)


@cache
def _rulebook(module: str) -> Rulebook:
    rulebook: Rulebook = import_module(module).RULEBOOK
    return rulebook


class _DeviceCheckMode(OperatorMode):
    def __init__(
        self, rules: Rulebook, operation: str, operands: Sequence[Operand], refuse: Callable[[Mismatch], None]
    ) -> None:
        super().__init__()
        self._rules = rules
        self._operation = operation
        self._operands = tuple(operands)
        self._refuse = refuse
        self._devices = OperandDevices(operands)
        self._refused_on: torch.device | None = None
        self._cut_off: list[tuple[Tensor, Argument, torch.device]] = []

    def run(
        self, func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Any, torch.device]:
        function_rule = self._rules.functions.get(func)
        if device := function_rule and self._apply_function_check(function_rule, args, kwargs):
            return func(*args, **kwargs), device
        with self:
            result = func(*args, **kwargs)
        if self._rules.check_out and "out" in kwargs:
            self._apply_function_check(FunctionRule((), self._rules.check_out), args, kwargs)
        if self._refused_on:
            return result, self._refused_on
        self._watch_backward()
        return result, self._place(result)

    def _apply_function_check(
        self, function_rule: FunctionRule, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> torch.device | None:
        """The result's device, if the function's own rule settles the call."""
        names = dict.fromkeys(
            (*function_rule.parameters, *map(str, range(len(function_rule.parameters), len(args))), *kwargs)
        )
        formals = [SchemaArgument(name, written=name == "out") for name in names]
        call = self._devices.bind(self._operation, formals, args, kwargs)
        acceptance = self._apply_check(function_rule.rule, call) if call.is_mixed else None
        return self._refused_on if acceptance is None else acceptance.device or call.device

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._refused_on:
            return func(*args, **kwargs)
        operator = describe(func)
        call = self._devices.bind(operator.name, operator.formals, args, kwargs)
        if not call.is_mixed:
            result = func(*args, **kwargs)
            if _decides_device(call):
                self._devices.record(result, call.device, call.arguments)
            return result
        if rule := self._rules.rule_for(operator):
            return (self._run_batch if call.name.startswith("_foreach_") else self._run_one)(rule, func, call)
        # A tensor subclass has its own idea of the operator, which the composite kernel would bypass.
        if types or operator.composite is None:
            return func(*args, **kwargs)
        with self:
            return operator.composite(*args, **kwargs)

    def _run_one(self, rule: Rule, func: Any, call: Call) -> Any:
        acceptance = self._apply_check(rule, call) or Acceptance()
        device = acceptance.device or call.device
        result = func(**{**call.values, **{name: call.values[name].clone() for name in acceptance.unwritten}})
        self._devices.record(result, device, call.arguments)
        for _, output in list(numbered_tensors(result))[:1]:
            self._cut_off += [(output, argument, call.device) for argument in acceptance.cut_off]
        return result

    def _run_batch(self, rule: Rule, func: Any, call: Call) -> Any:
        parts = _positions(call)
        verdicts = [self._apply_check(rule, part) if part.is_mixed else None for part in parts]
        result = func(**call.values)
        for output, part, verdict in zip(result or (), parts, verdicts, strict=False):
            self._devices.record(output, (verdict and verdict.device) or part.device, part.arguments)
        return result

    def _apply_check(self, rule: Rule, call: Call) -> Acceptance | None:
        verdict = None if self._refused_on else rule(call)
        if not isinstance(verdict, Refusal):
            return verdict
        mismatch = self._blame(verdict.error(verdict.message), verdict.among)
        self._refused_on = mismatch.device
        self._refuse(mismatch)
        return None

    def _blame(self, error: Exception, among: Sequence[Argument]) -> Mismatch:
        origins = sorted({origin for argument in among for origin in argument.origins})
        involved = [self._operands[origin] for origin in origins]
        device = intended_device(involved if any(each.device != CPU for each in involved) else self._operands)
        misplaced = tuple(operand for operand in involved if operand.device != device)
        return Mismatch(error, self._operation, self._operands, misplaced, device)

    def _watch_backward(self) -> None:
        for output, argument, device in self._cut_off:
            mismatch = self._blame(RuntimeError(), [argument])
            # The graph keeps this, and the output keeps the graph, so an operand written in place would leak.
            kept = tuple(operand for operand in mismatch.operands if operand.tensor is not output)
            if refuse_gradient(
                output, argument, replace(mismatch, operands=kept, device=device), self._refuse
            ):
                return

    def _place(self, result: Any) -> torch.device:
        """The device of the first result. Any other result that is elsewhere is tagged here."""
        placed = [
            (tensor, at) for _, tensor in numbered_tensors(result) if (at := self._devices.device_of(tensor))
        ]
        device = placed[0][1] if placed else _first_accelerator(self._operands)
        for tensor, at in placed:
            if at != device:
                tags.tag_new(tensor, at)
        return device


def _decides_device(call: Call) -> bool:
    """Whether the result of a call whose known arguments agree is certain to be where they are."""
    if not call.arguments or call.values.get("device") is not None or call.family == "copy":
        return False
    passed = sum(1 for value in call.values.values() for _ in numbered_tensors(value))
    return passed == len(call.arguments) or not all(argument.is_cpu_scalar for argument in call.arguments)


def _positions(call: Call) -> list[Call]:
    """The calls of which a `_foreach_` call is a batch."""
    count = max(len(value) for value in call.values.values() if isinstance(value, list | tuple))
    columns: list[list[Argument]] = [[] for _ in range(count)]
    for argument in call.arguments:
        for column in columns if argument.position is None else [columns[argument.position]]:
            column.append(argument)
    return [call.having(column) for column in columns]


def _first_accelerator(operands: Sequence[Operand]) -> torch.device:
    return next((operand.device for operand in operands if operand.device != CPU), CPU)
