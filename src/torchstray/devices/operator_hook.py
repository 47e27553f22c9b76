"""The one way to see, refuse or replace the aten operators of a program: forward, backward and optimizer.

Seeing operators takes a dispatch mode, which is slow and changes the last bits of a few gradients. So each
hook says which of the program's calls it wants, and a call that no hook wants runs without the mode.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchstray.compat.kernels import composite_hooks_registered, intercept_composite_ops, parts_of
from torchstray.compat.operators import (
    OperatorMode,
    has_own_dispatch,
    is_faking,
    pop_dispatch_mode,
    push_dispatch_mode,
    takes_functions,
)
from torchstray.compat.storage import disable_torch_function
from torchstray.devices.placement import place, place_of, tensors_in
from torchstray.state.tags import CPU

_FROM_PYTHON_DATA = torch.ops.aten.lift_fresh.default


@dataclass(slots=True)
class OperatorCall:
    """One call of an operator. It holds the program's tensors, so a hook must not keep it."""

    operator: Any
    """An `OpOverload`, or an operator like `cond` that takes functions."""
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    inputs: Sequence[Tensor]
    device: torch.device
    """The simulated device that it runs on."""
    in_backward: bool = False
    """Whether a backward formula calls it, and not the program."""


@dataclass(slots=True)
class ProgramCall:
    """One call that the program makes on an accelerator, such as `F.linear(x, weight)`."""

    func: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    device: torch.device


Proceed = Callable[[OperatorCall], Any]
"""Passes a call on to the hooks of later stages, and then to torch."""


class Stage(IntEnum):
    """The order in which hooks get a call."""

    CHECK = 0
    WATCH = 1
    REPLACE = 2
    COMPUTE = 3


class OperatorHook:
    """Override what you need, and list the hook in a `Backend` or pass it to `machine.hooks.add`.

    This one refuses integer products:

        class NoIntegerProducts(OperatorHook):
            stage = Stage.CHECK

            def run(self, call, proceed):
                if call.operator is torch.ops.aten.mm.default and not call.inputs[0].is_floating_point():
                    raise RuntimeError("no kernel")
                return proceed(call)
    """

    stage = Stage.WATCH
    composites: frozenset[str] = frozenset()
    """Operators to get in `run_composite` before autograd takes them apart, as `name` or `name.overload`."""
    functions: frozenset[Any] | None = None
    """The only functions whose calls it may want, if it knows them. Other calls then do not pay for it."""
    is_always_on = False
    """Whether it gets every operator, also of calls on the CPU, in each thread that is `watching_thread`."""

    def wants(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Whether to get the operators of this call of the program's, which runs on an accelerator."""
        return True

    def wants_backward(self, roots: Sequence[Tensor]) -> bool:
        return True

    def run_call(self, call: ProgramCall, proceed: Callable[[], Any]) -> Any:
        """Called around a call that it wants, before autocast."""
        return proceed()

    def run(self, call: OperatorCall, proceed: Proceed) -> Any:
        """Called below autograd, with torch functions disabled. Part of a call may be on the CPU.

        A hook that does not override it costs no dispatch mode.
        """
        return proceed(call)

    def run_composite(self, call: OperatorCall, proceed: Proceed) -> Any:
        """Called after autocast and above autograd. The operators that it calls then come to `run`."""
        return proceed(call)


class _Chain:
    """The hooks that want one call."""

    def __init__(self, hooks: Sequence[OperatorHook]) -> None:
        self.hooks = hooks
        self.has_composites = any(hook.composites for hook in hooks)
        steps = [hook.run for hook in hooks if type(hook).run is not OperatorHook.run]
        self.needs_mode = bool(steps)
        self.run = _linked(steps)


def _linked(steps: Sequence[Callable[[OperatorCall, Proceed], Any]]) -> Proceed:
    proceed: Proceed = _call_torch
    for step in reversed(steps):
        proceed = partial(step, proceed=proceed)
    return proceed


def _call_torch(call: OperatorCall) -> Any:
    return call.operator(*call.args, **call.kwargs)


class _ThreadState(threading.local):
    is_watched = False
    chain: _Chain | None = None
    """Of the running call or backward pass."""
    device: torch.device | None = CPU
    """Of the running call. None in backward, where an operator is on the device of its operands."""
    latest: torch.device = CPU
    """Of the latest operator, which an operator with no operands follows in backward."""


class OperatorHooks:
    """The hooks of one machine."""

    def __init__(self, cleanup: ExitStack) -> None:
        self.all: tuple[OperatorHook, ...] = ()
        self._general: tuple[OperatorHook, ...] = ()
        self._by_function: dict[Any, tuple[OperatorHook, ...]] = {}
        self._always_on = _Chain(())
        self._chains: dict[tuple[OperatorHook, ...], _Chain] = {}
        self._composites: set[str] = set()
        self._registrations = cleanup.enter_context(ExitStack())
        self._thread = _ThreadState()
        self._mode = _Mode(self)

    def add(self, hook: OperatorHook) -> None:
        """Until the simulation ends."""
        self.all = tuple(sorted((*self.all, hook), key=lambda each: each.stage))
        self._general = tuple(each for each in self.all if each.functions is None)
        self._by_function = {
            func: tuple(each for each in self.all if each.functions is None or func in each.functions)
            for named in self.all
            for func in named.functions or ()
        }
        self._always_on = _Chain([each for each in self.all if each.is_always_on])
        if not hook.composites <= self._composites:
            self._composites |= hook.composites
            self._registrations.close()
            kernels = {name: partial(self._run_composite, name) for name in self._composites}
            self._registrations.enter_context(composite_hooks_registered(kernels))

    def wanting(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[OperatorHook]:
        hooks = self._by_function.get(func, self._general)
        if len(hooks) == 1:  # The usual case, and a comprehension costs a call of its own.
            return hooks if hooks[0].wants(func, args, kwargs) else ()
        return [hook for hook in hooks if hook.wants(func, args, kwargs)]

    def run_call(self, hooks: Sequence[OperatorHook], call: ProgramCall, proceed: Callable[[], Any]) -> Any:
        for hook in reversed(hooks):
            if type(hook).run_call is not OperatorHook.run_call:
                proceed = partial(hook.run_call, call, proceed)
        return self.run(hooks, call.device, proceed)

    def run(self, hooks: Sequence[OperatorHook], device: torch.device | None, call: Callable[[], Any]) -> Any:
        """Make a call whose operators `hooks` get. `device` is None for a backward pass."""
        key = tuple(hooks)
        chain = self._chains.get(key) or self._chains.setdefault(key, _Chain(key))
        thread = self._thread
        outer = thread.is_watched, thread.chain, thread.device
        pushes_mode = chain.needs_mode and not outer[0]
        if pushes_mode:
            push_dispatch_mode(self._mode)
        thread.is_watched, thread.chain, thread.device = outer[0] or pushes_mode, chain, device
        try:
            return intercept_composite_ops(call) if chain.has_composites and device else call()
        finally:
            thread.is_watched, thread.chain, thread.device = outer
            if pushes_mode:
                pop_dispatch_mode(self._mode)

    def run_backward(self, roots: Sequence[Tensor], device: torch.device, call: Callable[[], Any]) -> Any:
        hooks = [hook for hook in self.all if hook.wants_backward(roots)]
        self._thread.latest = device
        return self.run(hooks, None, call) if hooks else call()

    @contextmanager
    def watching_thread(self) -> Iterator[None]:
        """Give every operator of this thread to the hooks that are always on, if there are any."""
        if self._thread.is_watched or not self._always_on.hooks:
            yield
            return
        push_dispatch_mode(self._mode)
        self._thread.is_watched = True
        try:
            yield
        finally:
            self._thread.is_watched = False
            pop_dispatch_mode(self._mode)

    def run_operator(self, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        call = self._call_of(operator, args, kwargs)
        result = (self._thread.chain or self._always_on).run(call)
        if call.device is not CPU or self._thread.chain is not None:
            place(result, call.device, besides=() if operator is _FROM_PYTHON_DATA else call.inputs)
        return result

    def _run_composite(self, name: str, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
        hooks = (self._thread.chain or self._always_on).hooks
        proceed = _linked([hook.run_composite for hook in hooks if name in hook.composites])
        with disable_torch_function():
            return proceed(self._call_of(operator, args, kwargs))

    def _call_of(self, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> OperatorCall:
        thread = self._thread
        inputs = tensors_in((*args, *kwargs.values()) if kwargs else args)
        thread.latest = CPU if operator is _FROM_PYTHON_DATA else self._device_of(inputs)
        return OperatorCall(operator, args, kwargs, inputs, thread.latest, thread.device is None)

    def _device_of(self, inputs: Sequence[Tensor]) -> torch.device:
        is_known = True
        for tensor in inputs:
            device = place_of(tensor)
            if device is None:
                is_known = False
            elif device is not CPU:
                return device
        if not inputs:
            return self._thread.device or self._thread.latest
        # An optimizer's step counter is on the CPU, and so is some of many a backward pass.
        return CPU if is_known else self._thread.device or CPU


class _Mode(OperatorMode):
    supports_higher_order_operators = True

    def __init__(self, hooks: OperatorHooks) -> None:
        super().__init__()
        self._hooks = hooks

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if is_faking():  # DTensor works out shapes so. No kernel runs, and no memory is taken.
            return func(*args, **(kwargs or {}))
        if types and has_own_dispatch(types):
            # A tensor subclass such as DTensor goes first, and we get the operators that it calls.
            return NotImplemented
        # The function mode is on in backward, and would take each operator for a call of the program's.
        with disable_torch_function():
            if takes_functions(func) or (composite := parts_of(func)) is None:
                return self._hooks.run_operator(func, args, kwargs or {})
            push_dispatch_mode(self)
            try:
                return composite(*args, **(kwargs or {}))
            finally:
                pop_dispatch_mode(self)
