"""Refuses a trace that has the device of its example frozen into it, when it is run on another device.

A trace runs eagerly in a simulation. It is really traced only if it is called on another device.
"""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from torchstray.compat.frames import caller_frame
from torchstray.compat.function_modes import is_on, switched_off
from torchstray.compat.modules import add_own_pre_hook, parameters_below
from torchstray.devices import machine as machines
from torchstray.devices.events import TraceMismatch
from torchstray.devices.frozen_devices import FrozenDevice, first_frozen_device
from torchstray.devices.machine import Machine
from torchstray.devices.placement import tensors_in
from torchstray.report.finding import Location
from torchstray.state.tags import CPU, device_of


@dataclass(eq=False)
class _Trace:
    compiled: Callable[[], Any]
    device: torch.device
    location: Location | None
    is_module: bool = True

    @functools.cached_property
    def frozen(self) -> FrozenDevice | None:
        # A model that cannot be traced fails in the same way on the CPU.
        with (
            suppress(Exception),
            switched_off(),
            warnings.catch_warnings(action="ignore"),
            torch.random.fork_rng(devices=[]),
        ):
            return first_frozen_device(self.compiled().inlined_graph)
        return None

    def check(self, *arguments: object) -> None:
        machine = machines.running
        if machine is None or not is_on() or (device := _device_of(arguments, self.device)) is self.device:
            return
        if frozen := self.frozen:
            error = RuntimeError(
                "Expected all tensors to be on the same device, "
                f"but found at least two devices, {device} and {self.device}!"
            )
            facts = self.device, self.location, frozen.made_at, self.is_module
            machine.refuse(TraceMismatch(error, frozen.operation, (), (), device, *facts))

    def __deepcopy__(self, _memo: object) -> "_Trace":
        return self


def checked(eager: Any, trace: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`eager` is the module or function that runs in place of `trace(*args, **kwargs)`."""
    frame = caller_frame()
    location = frame and Location(frame.f_code.co_filename, frame.f_lineno)
    is_module = isinstance(eager, nn.Module)
    given = inspect.signature(trace).bind(*args, **kwargs).arguments
    examples = _run_examples(eager, given)
    device = _device_of([examples, parameters_below(eager) if is_module else ()], CPU)
    compiled = functools.partial(trace, **given | {"check_trace": False})
    record = _Trace(compiled, device, location, is_module)
    if is_module:
        add_own_pre_hook(eager, record.check)
        return eager

    @functools.wraps(eager)
    def call(*args: Any, **kwargs: Any) -> Any:
        record.check(*args, *kwargs.values())
        return eager(*args, **kwargs)

    return call


def _run_examples(eager: Any, given: dict[str, Any]) -> list[Any]:
    """Call it as a real trace does, so that an example on the wrong device is refused. Gives the examples."""
    by_name = given.get("example_kwarg_inputs")
    if "inputs" in given:  # It is `trace_module`.
        calls = [(getattr(eager, method), example) for method, example in given["inputs"].items()]
    else:
        calls = [(eager, given.get("example_inputs") if by_name is None else by_name)]
    for function, example in calls:
        if by_name is not None or given.get("example_inputs_is_kwarg"):
            function(**example)
        elif example is not None:
            function(*((example,) if isinstance(example, torch.Tensor | dict) else example))
    return [list(each.values()) if isinstance(each, dict) else each for _, each in calls]


@dataclass
class _Files:
    saved_from_device: set[str] = field(default_factory=set)
    """The names of traced classes. Their files name the CPU only because the device is simulated."""


def note_saved(machine: Machine, module: nn.Module) -> None:
    if any(machine.is_accelerator(device_of(each)) for each in parameters_below(module)):
        machine.part(_Files).saved_from_device.add(type(module).__name__)


def note_loaded(machine: Machine, module: Any) -> None:
    if module.original_name not in machine.part(_Files).saved_from_device:
        add_own_pre_hook(module, _Trace(lambda: module, CPU, None).check)


def _device_of(values: Iterable[object], default: torch.device) -> torch.device:
    """That of the first tensor which is not on the CPU. `default` if there is no tensor at all."""
    devices = list(map(device_of, tensors_in(values)))
    return next((each for each in devices if each is not CPU), CPU) if devices else default
