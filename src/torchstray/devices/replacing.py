"""Functions that replace torch's while a simulation runs.

A module that is imported during a simulation keeps the replacements that it imported. So each looks up the
running machine when it is called, and is the original again when there is none.
"""

from collections.abc import Iterator, Mapping
from functools import wraps
from typing import Any

from torchstray.compat.classes import constructed_by
from torchstray.compat.frames import hide_our_frames
from torchstray.compat.internals import Internal
from torchstray.compat.patching import Patch
from torchstray.devices import machine as machines
from torchstray.devices.backend import Function
from torchstray.devices.errors import NotSimulatedError
from torchstray.devices.machine import Machine


def simulated_function(original: Function, simulated: Function, *, backend: str | None = None) -> Function:
    """A function that calls `simulated(machine, original, *args, **kwargs)` while `backend` is simulated."""

    @wraps(original, updated=() if isinstance(original, type) else ("__dict__",))
    def call(*args: Any, **kwargs: Any) -> Any:
        machine = machines.running
        try:
            if machine is None or (backend is not None and backend != machine.backend.name):
                return original(*args, **kwargs)
            return simulated(machine, original, *args, **kwargs)
        except Exception as error:
            hide_our_frames(error)
            raise

    return call


def around(target: Any, name: str, simulated: Function, reason: str, *, backend: str | None = None) -> Patch:
    """Patch a function or method with `simulated(machine, original, *args, **kwargs)`."""
    return Patch(target, name, simulated_function(getattr(target, name), simulated, backend=backend), reason)


def around_internal(internal: Internal, simulated: Function, *, backend: str | None = None) -> Patch:
    return around(internal.owner, internal.name, simulated, internal.reason, backend=backend)


def replace_functions(
    targets: tuple[Any, ...], functions: Mapping[str, Function], reason: str, *, backend: str | None = None
) -> Iterator[Patch]:
    """Patch each name with `function(machine, *args, **kwargs)`, in those of `targets` that have it.

    The names differ between versions and builds of torch, and a program cannot call one that is not there.
    """
    for name, function in functions.items():
        for target in targets:
            if hasattr(target, name):
                yield around(target, name, _without_original(function), reason, backend=backend)


def supply_functions(
    target: Any, functions: Mapping[str, Function], reason: str, *, backend: str
) -> Iterator[Patch]:
    """As `replace_functions`, for names that a build without the device lacks, and that programs call."""
    for name, function in functions.items():
        original = getattr(target, name, not_simulated(f"{name} outside a simulation of {backend}"))
        yield Patch(
            target, name, simulated_function(original, _without_original(function), backend=backend), reason
        )


def returns(value: object) -> Function:
    """For `replace_functions`: a function that always gives `value`."""
    return lambda *args, **kwargs: value


def not_simulated(what: str) -> Function:
    """For `replace_functions`: a function that says that `what` needs real hardware."""

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise NotSimulatedError.for_lack_of(what)

    return refuse


def simulated_class(
    original: type, simulated: Function, *, instances: type, backend: str | None = None
) -> type:
    """A class that is `original`, except that calling it is `simulated(machine, original, ...)`."""
    return constructed_by(
        original, simulated_function(original, simulated, backend=backend), instances=instances
    )


def _without_original(function: Function) -> Function:
    def simulated(machine: Machine, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        return function(machine, *args, **kwargs)

    return simulated
