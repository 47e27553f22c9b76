"""Gradients get the device of their forward tensor where Python first sees them.

Built-in backward formulas run in C++, untouched, which is why gradients are bit-equal to a CPU run.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

from torchstray.compat import internals
from torchstray.compat.autograd import accumulating_leaf, custom_node, unbound_apply
from torchstray.compat.function_modes import is_on, switched_off, switched_on
from torchstray.compat.operators import is_fake
from torchstray.compat.patching import Patch
from torchstray.compat.storage import disable_torch_function
from torchstray.devices.backend import Function
from torchstray.devices.calls import name_of
from torchstray.devices.events import Operand
from torchstray.devices.handlers.moves import type_name
from torchstray.devices.machine import Machine
from torchstray.devices.mode import MODE
from torchstray.devices.placement import tensors_in
from torchstray.devices.replacing import around, around_internal, simulated_function
from torchstray.state import tags
from torchstray.state.tags import CPU

_DEVICES = "_torchstray_devices"
"""On a custom Function's `ctx`: the devices of its inputs and outputs, or None if the mode was off."""


def patches() -> Iterator[Patch]:
    yield around_internal(internals.RUN_BACKWARD, _run_backward)
    yield around_internal(internals.FUNCTION_BACKWARD, _function_backward)
    yield around_internal(internals.PUSH_SAVED_TENSOR_HOOKS, _push_saved_tensor_hooks)
    yield around(Tensor, "register_hook", _register_hook, "The engine hands a hook an untagged gradient.")

    apply = unbound_apply()
    simulated = simulated_function(
        lambda cls, /, *args, **kwargs: apply.__get__(None, cls)(*args, **kwargs), _apply
    )
    simulated.__name__ = "apply"
    yield Patch(
        torch.autograd.Function, "apply", classmethod(simulated), "Its backward needs the forward's devices."
    )

    checks = internals.CHECKPOINT_CHECKS
    yield Patch(
        checks.value, "default", simulated_function(checks.value["default"], _unobserved_call), checks.reason
    )


def _unobserved_call(machine: Machine, original: Function, /, *args: Any) -> Any:
    with disable_torch_function():
        return original(*args)


def _delivered(gradient: Any, device: torch.device | None) -> Any:
    """`gradient`, tagged with `device`."""
    if not isinstance(gradient, Tensor) or device is None or device.type == "meta":
        return gradient
    if tags.tag_of(gradient) not in (None, device):
        # An operation on a scalar and a tensor gives both the same gradient, wherever the scalar is.
        with disable_torch_function():
            gradient = gradient.clone()
    tags.tag(gradient, device)
    return gradient


def _misplaced(gradient: object, device: torch.device | None) -> Operand | None:
    """`gradient` as an operand, if the engine would refuse it for a tensor on `device`. It moves a scalar."""
    if not isinstance(gradient, Tensor) or device is None:
        return None
    found = tags.tag_of(gradient)
    if found in (None, device):
        return None
    with disable_torch_function():
        return Operand(gradient, found) if found and gradient.dim() > 0 else None


def _invalid_gradient(index: int, device: torch.device, found: Operand) -> str:
    return f"invalid gradient at index {index} - expected device {device} but got {found.device}"


def _run_backward(machine: Machine, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    if not is_on():
        return original(*args, **kwargs)
    roots, seeds, _, _, inputs, *_ = args
    devices = [machine.locate(root) if isinstance(root, Tensor) else None for root in roots]
    for index, (seed, device) in enumerate(zip(seeds, devices, strict=False)):
        if device and (wrong := _misplaced(seed, device)):
            error = RuntimeError(_invalid_gradient(index, device, wrong))
            machine.refuse_operand(error, "backward", wrong, device)
    if kwargs["accumulate_grad"]:
        machine.report_backward(tensors_in(roots))
    else:
        machine.report_differentiation(tensors_in(inputs))
    device = next(filter(None, devices), machine.current)
    # The dispatch of fake tensors is written in Python, and needs their real devices.
    with machine.assuming_device(device), switched_off() if any(map(is_fake, roots)) else nullcontext():
        gradients = machine.hooks.run_backward(tensors_in(roots), device, partial(original, *args, **kwargs))
    if kwargs["accumulate_grad"]:
        return gradients
    return tuple(
        _delivered(gradient, machine.locate(source) if isinstance(source, Tensor) else None)
        for gradient, source in zip(gradients, inputs, strict=True)
    )


def _register_hook(machine: Machine, original: Function, /, tensor: Tensor, hook: Function) -> Any:
    if not is_on():
        return original(tensor, hook)
    with disable_torch_function():
        made_on = None if tensor.is_leaf else machine.locate(tensor)

    def simulated(machine: Machine, hook: Function, gradient: Tensor | None) -> Any:
        # A leaf may have moved since. Holding it would make a cycle, and `swap_tensors` refuses a weak hold.
        leaf = accumulating_leaf()
        device = made_on or (None if leaf is None else tags.tag_of(leaf))
        if device is None or not is_on():
            return hook(gradient)
        delivered = _delivered(gradient, device)
        result = hook(delivered)
        if wrong := _misplaced(result, device):
            error = RuntimeError(
                f"hook '{name_of(hook)}' has changed the type of value "
                f"(was {type_name(delivered, device)} got {type_name(result, wrong.device)})"
            )
            machine.refuse_operand(error, "register_hook", wrong, device)
        return result

    return original(tensor, simulated_function(hook, simulated))


def _apply(machine: Machine, original: Function, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    result = original(cls, *args, **kwargs)
    outputs = result if isinstance(result, tuple) else (result,)
    devices = None
    if is_on():
        inputs = [machine.locate(value) if isinstance(value, Tensor) else None for value in args]
        _adopt_outputs(machine, outputs, inputs)
        devices = inputs, [machine.locate(value) if isinstance(value, Tensor) else None for value in outputs]
    with disable_torch_function():
        for output in outputs:
            if isinstance(output, Tensor) and (node := custom_node(output)) is not None:
                vars(node).setdefault(_DEVICES, devices)
    return result


def _adopt_outputs(machine: Machine, outputs: Sequence[Any], inputs: Sequence[torch.device | None]) -> None:
    """A forward that calls a C++ extension gives tensors that the mode has not seen."""
    if device := next((device for device in inputs if device and machine.is_accelerator(device)), None):
        for output in outputs:
            if isinstance(output, Tensor):
                tags.tag_new(output, device)


def _function_backward(machine: Machine, original: Function, ctx: Any, /, *gradients: Any) -> Any:
    if _DEVICES not in vars(ctx) or not is_on():
        return original(ctx, *gradients)
    if vars(ctx)[_DEVICES] is None:
        # The forward ran inside an operator and saw the real device, so the backward must too.
        return _unobserved_call(machine, original, ctx, *gradients)
    inputs, outputs = vars(ctx)[_DEVICES]
    padded = [*outputs, *[None] * len(gradients)]
    with machine.assuming_device(next(filter(None, outputs), CPU)):
        result = original(ctx, *map(_delivered, gradients, padded))
    _check_returned(machine, ctx, result if isinstance(result, tuple) else (result,), inputs)
    return result


def _check_returned(
    machine: Machine, ctx: Any, gradients: Sequence[Any], inputs: Sequence[torch.device | None]
) -> None:
    slots = zip(gradients, inputs, ctx.needs_input_grad, strict=False)
    tensor_slots = [(gradient, device, needed) for gradient, device, needed in slots if device]
    for index, (gradient, device, needed) in enumerate(tensor_slots):
        if needed and (wrong := _misplaced(gradient, device)):
            name = type(ctx).__name__
            error = RuntimeError(f"Function {name} returned an {_invalid_gradient(index, device, wrong)}")
            machine.refuse_operand(error, name, wrong, device)


def _push_saved_tensor_hooks(
    machine: Machine, original: Function, /, pack: Function, unpack: Function
) -> Any:
    machine.has_saved_tensor_hooks = True
    # Checkpointing is common, and its hooks never ask for a device.
    if is_on() and getattr(pack, "__module__", None) != "torch.utils.checkpoint":
        machine.wrap_calls(_presume_results)
        pack = _with_mode_on(pack)
    return original(pack, unpack)


def _with_mode_on(hook: Function) -> Function:
    @wraps(hook)
    def call(tensor: Tensor) -> Any:
        with switched_on(MODE):
            return hook(tensor)

    return call


def _presume_results(machine: Machine, device: torch.device, call: Callable[[], Any]) -> Any:
    """A pack hook sees an operation's result before the mode has tagged it."""
    with machine.assuming_device(device):
        return call()
