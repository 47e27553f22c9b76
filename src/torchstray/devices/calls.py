"""Runs one torch call: finds where its operands are, has a mix checked, and tags what it makes."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchstray.compat.backing import real_device
from torchstray.compat.operators import is_fake, is_operator
from torchstray.devices.backend import Function
from torchstray.devices.events import Cause, Mismatch, Operand, RefusedCall
from torchstray.devices.machine import Machine
from torchstray.devices.mixing import run_mixed_call
from torchstray.devices.operator_hook import ProgramCall
from torchstray.devices.placement import tensors_in
from torchstray.state import tags
from torchstray.state.tags import CPU


def natively(machine: Machine, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The handler of calls that compute nothing, and so take tensors from any device."""
    return func(*args, **kwargs)


def run(machine: Machine, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The handler of every call that has no other."""
    wanted = kwargs.get("device")
    if machine.thread.backward_device is not None and is_operator(func) and wanted in (None, CPU):
        # A dispatch mode is replaying the inside of a backward formula, whose devices are the real ones.
        return func(*args, **kwargs)
    if isinstance(wanted, torch.device | str | int):
        return run_on(machine, machine.resolve(wanted), func, args, kwargs | {"device": CPU})
    return run_with(machine, tensors_in((*args, *kwargs.values())), func, args, kwargs)


def run_on(
    machine: Machine, device: torch.device, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Run a call that says where its result goes, wherever its arguments are."""
    if device.type == "meta":
        return func(*args, **kwargs | {"device": device})
    inputs = tensors_in((*args, *kwargs.values()))
    _place_operands(machine, inputs)
    _check_generator(machine, func, kwargs, device, ())
    pinned = kwargs.get("pin_memory")
    if pinned and device is not CPU and machine.backend.pinning_error:
        error = RuntimeError(machine.backend.pinning_error)
        machine.refuse_call(RefusedCall(error, Cause.PINNED, name_of(func), inputs, device))
    result = compute(machine, device, func, args, kwargs | {"pin_memory": False} if pinned else kwargs)
    _adopt(machine, func, inputs, result, device)
    if pinned and device is CPU:
        tags.pin(result)
    return result


def run_with(
    machine: Machine, inputs: Sequence[Tensor], func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Run a call whose device follows from `inputs`."""
    operands = _place_operands(machine, inputs)
    if any(operand.device.type == "meta" for operand in operands):
        return func(*args, **kwargs)
    devices = {operand.device for operand in operands}
    device = next((operand.device for operand in operands if operand.device is not CPU), CPU)
    if device is CPU and len(operands) < len(inputs):
        # A CPU scalar or index goes with a tensor on any device, so the result's is as unknown as the rest.
        return func(*args, **kwargs)
    _check_generator(machine, func, kwargs, device, operands)
    # A fake tensor says that it is on the CPU, wherever it was meant to be.
    if len(devices) > 1 and not any(map(is_fake, inputs)):
        call = partial(run_mixed_call, machine.backend, func, args, kwargs, operands, machine.refuse)
        result, device = compute(machine, device, func, args, kwargs, call)
        device = tags.interned(device.type, device.index)
    elif kwargs.get("pin_memory"):
        return run_on(machine, device, func, args, kwargs)
    else:
        result = compute(machine, device, func, args, kwargs)
    _adopt(machine, func, inputs, result, device)
    return result


def compute(
    machine: Machine,
    device: torch.device,
    func: Function,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    call: Callable[[], Any] | None = None,
) -> Any:
    """Run `func(*args, **kwargs)` on `device`, by way of `call` if that is given."""
    if device is CPU:
        return call() if call else func(*args, **kwargs)
    machine.operations += 1
    hooks = machine.hooks.wanting(func, args, kwargs)
    if not (hooks or call or machine.wrappers):
        return func(*args, **kwargs)
    call = call or partial(func, *args, **kwargs)
    for wrapper in machine.wrappers:
        call = partial(wrapper, machine, device, call)
    return machine.hooks.run_call(hooks, ProgramCall(func, args, kwargs, device), call) if hooks else call()


def tag_results(result: Any, device: torch.device) -> list[Tensor]:
    """Tag the tensors in `result` that have new storage, and give those."""
    return [tensor for tensor in tensors_in((result,)) if tags.tag_new(tensor, device)]


def name_of(func: Function) -> str:
    return getattr(func, "__name__", repr(func))


def _place_operands(machine: Machine, inputs: Sequence[Tensor]) -> list[Operand]:
    """The inputs whose devices are known."""
    operands = []
    for tensor in inputs:
        device = tags.tag_of(tensor) or _place_untagged(machine, tensor)
        if device is not None:
            operands.append(Operand(tensor, device))
    return operands


def _place_untagged(machine: Machine, tensor: Tensor) -> torch.device | None:
    if (real := real_device(tensor)) != CPU:
        return real
    if machine.thread.backward_device is not None:
        return None
    # It is older than the simulation. With a tag, it is not taken for new when a call returns a view of it.
    tags.tag(tensor, CPU)
    return CPU


def _adopt(
    machine: Machine, func: Function, inputs: Sequence[Tensor], result: Any, device: torch.device
) -> None:
    made = tag_results(result, device)
    if made and device is CPU:
        machine.report_host_result(name_of(func), inputs, made)


def _check_generator(
    machine: Machine,
    func: Function,
    kwargs: dict[str, Any],
    device: torch.device,
    operands: Sequence[Operand],
) -> None:
    generator = kwargs.get("generator")
    if generator is None or not machine.backend.has_generators or generator.device.type == device.type:
        return
    error = RuntimeError(
        f"Expected a '{device.type}' device type for generator but found '{generator.device.type}'"
    )
    machine.refuse(Mismatch(error, name_of(func), tuple(operands), (), device))
