"""Holds a device's `OperatorTable` against the operators of a program, and looks at few of its calls.

A call is looked at until one with the same signature has met nothing in the table. A backward pass is looked
at only if its graph has a node that can.
"""

import re
import threading
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from torchstray.compat.autocast import is_any_autocast_enabled
from torchstray.compat.autograd import next_node_number, nodes_behind, running_node
from torchstray.compat.frames import current_stack
from torchstray.compat.operators import describe, is_deterministic_mode_on, is_operator
from torchstray.devices.calls import name_of
from torchstray.devices.events import Cause, RefusedCall
from torchstray.devices.machine import Machine
from torchstray.devices.operator_hook import OperatorCall, OperatorHook, Proceed, ProgramCall, Stage
from torchstray.devices.placement import tensors_in
from torchstray.devices.refusals import overflow
from torchstray.devices.refusals.facts import Facts, dtype_name, facts_of, family_of
from torchstray.devices.refusals.signatures import has_full_precision, signature_of
from torchstray.devices.refusals.table import SCALAR_TYPES, OperatorRule, OperatorTable
from torchstray.devices.refusals.widening import SIXTEEN_BIT, WIDER, narrower, recast, run_wider

_FORWARD = "torchstray.forward"
"""In a node's metadata: the stack of the call that made it."""
_MOST_SIGNATURES = 10_000
_NO_CPU_KERNEL = re.compile(r"not implemented for '(Half|BFloat16)'")
_NO_KERNEL_ANYWHERE = re.compile(r"Low precision dtypes not supported|must be either float or double dtype")
"""What composite operators say of 16-bit operands, on every device."""
_FACTORISES = re.compile(r"linalg|cholesky|triangular_solve|geqrf|ormqr")
"""No device's library factorises a matrix in 16 bits, so the CPU's error stands for the device's."""
_WARN_ONLY = (
    "{} does not have a deterministic implementation, but you set "
    "'torch.use_deterministic_algorithms(True, warn_only=True)'."
)


class _Seen(threading.local):
    """What the operators of the running call have shown."""

    function = ""
    """The name that the program called."""
    is_concerned = False
    was_widened = False

    def __init__(self) -> None:
        self.dtypes: set[torch.dtype] = set()


class RefusalHook(OperatorHook):
    """Refuses what the table says that the device refuses, and computes wider what only the CPU lacks."""

    stage = Stage.REPLACE

    def __init__(self, machine: Machine, table: OperatorTable) -> None:
        self._machine = machine
        self._table = table
        self._functions = table.functions
        self._cleared: set[Hashable] = set()
        self._marked_nodes: set[str] = set()
        self._seen = _Seen()

    def wants(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        if (
            self._functions is not None
            and has_full_precision(args)
            and (not kwargs or has_full_precision(_without_out(kwargs).values()))
            and not (is_any_autocast_enabled() or is_deterministic_mode_on())
            and getattr(func, "__name__", None) not in self._functions
        ):
            return False
        return signature_of(func, args, kwargs, self._machine.backend.name) not in self._cleared

    def wants_backward(self, roots: Sequence[Tensor]) -> bool:
        is_deterministic = is_deterministic_mode_on()
        return (is_deterministic or bool(self._marked_nodes)) and any(
            (node.name() in self._marked_nodes and _FORWARD in node.metadata)
            or (is_deterministic and self._table.concerns_node(node.name(), SCALAR_TYPES, True))
            for node in nodes_behind(roots)
        )

    def run_call(self, call: ProgramCall, proceed: Callable[[], Any]) -> Any:
        seen, first_node = self._seen, next_node_number()
        signature = signature_of(call.func, call.args, call.kwargs, self._machine.backend.name)
        seen.is_concerned, seen.was_widened, seen.dtypes = False, False, set()
        seen.function = name_of(call.func).partition(".")[0]
        try:
            result = proceed()
        except RuntimeError as error:
            if hasattr(error, "__notes__") or not _NO_KERNEL_ANYWHERE.search(str(error)):
                raise
            return self._refuse_16_bits(call, error)
        if next_node_number() != first_node:
            self._mark_nodes(tensors_in((result, *call.args[:1])), first_node)
        if not seen.is_concerned:
            if len(self._cleared) > _MOST_SIGNATURES:
                self._cleared.clear()
            self._cleared.add(signature)
        return result

    def run(self, call: OperatorCall, proceed: Proceed) -> Any:
        if not (is_operator(call.operator) and self._machine.is_accelerator(call.device)):
            return proceed(call)
        family = family_of(call.operator)
        self._seen.dtypes.update(tensor.dtype for tensor in call.inputs)
        if family in overflow.FILLS and (found := overflow.overflow_in(call, family)):
            self._refuse(call, overflow.overflow_error(found[1]), Cause.OVERFLOW, found)
            call = overflow.saturated(call, *found)
        rule = self._apply_rules(call, family)
        try:
            return proceed(call)
        except RuntimeError as error:
            if not self._may_widen(call, rule, error):
                raise
            self._seen.is_concerned = self._seen.was_widened = True
            with suppress(NotImplementedError):
                return run_wider(call, proceed)
            raise

    def _apply_rules(self, call: OperatorCall, family: str) -> OperatorRule | None:
        """The rule that holds for the call, if the simulation carries on after it."""
        rules = self._table.rules_for(call.operator, family)
        if not rules:
            return None
        facts = facts_of(call.operator, call.args, call.kwargs)
        is_deterministic = is_deterministic_mode_on()
        function = "" if call.in_backward else self._seen.function
        for rule in rules:
            if rule.holds_in(function, family) and rule.concerns(facts["dtypes"], is_deterministic):
                self._seen.is_concerned |= rule.error is not None
                if rule.holds_for(facts):
                    if rule.error is not None:
                        self._enforce(rule, call, facts)
                    return rule
        return None

    def _enforce(self, rule: OperatorRule, call: OperatorCall, facts: Facts) -> None:
        error = rule.error_for(call.operator.name(), facts)
        if rule.cause is Cause.NONDETERMINISTIC and torch.is_deterministic_algorithms_warn_only_enabled():
            warnings.warn(_WARN_ONLY.format(str(error).partition(" does not have")[0]), stacklevel=1)
        elif rule.warning:
            warnings.warn(rule.warning.format(operator=call.operator.name()), stacklevel=1)
        else:
            self._refuse(call, error, rule.cause, reason=rule.reason)

    def _refuse(
        self,
        call: OperatorCall,
        error: Exception,
        cause: Cause,
        overflowing: tuple[float, torch.dtype] | None = None,
        reason: str = "",
    ) -> None:
        self._seen.is_concerned = True
        node: Any = running_node() if call.in_backward else None
        refused = RefusedCall(
            error=error,
            cause=cause,
            operation=family_of(call.operator),
            operands=call.inputs,
            device=call.device,
            reason=reason,
            in_backward=call.in_backward,
            forward=None if node is None else node.metadata.get(_FORWARD),
            overflow=overflowing,
            results=describe(call.operator).results,
        )
        self._machine.refuse_call(refused)

    def _may_widen(self, call: OperatorCall, rule: OperatorRule | None, error: RuntimeError) -> bool:
        if rule is not None:
            return rule.error is None or any(tensor.dtype in WIDER for tensor in call.inputs)
        if family_of(call.operator) in overflow.CLAMPS and "without overflow" in str(error):
            return call.inputs[0].dtype in SIXTEEN_BIT
        if not (found := _NO_CPU_KERNEL.search(str(error))):
            return False
        if _FACTORISES.search(family_of(call.operator)):
            self._refuse(call, error, Cause.DTYPE)
            return True
        self._machine.add_caveat(
            f"The CPU has no `{family_of(call.operator)}` for {found[1]}, so it was computed in float32. "
            "Whether the device has one was not checked."
        )
        return True

    def _refuse_16_bits(self, call: ProgramCall, error: RuntimeError) -> Any:
        operands = tensors_in((*call.args, *call.kwargs.values()))
        dtype = next((tensor.dtype for tensor in operands if tensor.dtype in SIXTEEN_BIT), None)
        if dtype is None:
            raise error
        self._machine.refuse_call(
            RefusedCall(
                error=error,
                cause=Cause.DTYPE,
                operation=name_of(call.func),
                operands=operands,
                device=call.device,
            )
        )
        return recast(call.func(*recast(call.args, WIDER), **recast(call.kwargs, WIDER)), narrower(dtype))

    def _mark_nodes(self, results: Sequence[Tensor], first_node: int) -> None:
        """Mark the call's nodes whose backward must be looked at, with the stack to blame for them."""
        seen, is_deterministic = self._seen, is_deterministic_mode_on()
        dtypes = set(map(dtype_name, seen.dtypes))
        for node in nodes_behind(results, since=first_node):
            if seen.was_widened or self._table.concerns_node(node.name(), dtypes, is_deterministic):
                node.metadata[_FORWARD] = current_stack()
                self._marked_nodes.add(node.name())
                seen.is_concerned = True


def _without_out(kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
    """Under a dispatch mode a few functions forget to fill `out`, so its dtype must not bring one on."""
    return {name: value for name, value in kwargs.items() if name != "out"} if "out" in kwargs else kwargs
