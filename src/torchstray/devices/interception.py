"""Stepping into some of a running machine's calls, for features that most programs never pay for."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torchstray.compat import internals
from torchstray.compat.patching import patched
from torchstray.devices.backend import Function, Handler
from torchstray.devices.calls import run
from torchstray.devices.machine import Machine
from torchstray.devices.replacing import around_internal

Interceptor = Callable[[tuple[Any, ...], Callable[[], Any]], Any]
"""It gets a call's positional arguments, and a function that makes the call."""


def intercept(machine: Machine, functions: Iterable[Function], interceptor: Interceptor) -> None:
    """Until the simulation ends. The function mode is off inside `interceptor`."""
    for function in functions:
        machine.handlers[function] = partial(_handle, interceptor, machine.handlers.get(function, run))


def intercept_backward(machine: Machine, interceptor: Interceptor) -> None:
    """Until the simulation ends. The first argument is the tuple of roots, and the function mode is on."""

    def run_backward(_: Machine, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        return interceptor(args, partial(original, *args, **kwargs))

    machine.cleanup.enter_context(patched([around_internal(internals.RUN_BACKWARD, run_backward)]))


def _handle(
    interceptor: Interceptor,
    handler: Handler,
    machine: Machine,
    func: Function,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    return interceptor(args, partial(handler, machine, func, args, kwargs))
