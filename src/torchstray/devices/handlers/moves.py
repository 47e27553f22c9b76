"""Copies between devices: `to` and the like, `copy_`, and pinning."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchstray.compat.backing import backing_storages, unshare_parts
from torchstray.compat.operators import foreach_copy_
from torchstray.compat.storage import disable_torch_function
from torchstray.device_names import BACKENDS
from torchstray.devices.backend import Function, Handler
from torchstray.devices.calls import compute, name_of, run, run_on, run_with
from torchstray.devices.events import Operand
from torchstray.devices.machine import Machine
from torchstray.devices.placement import tensors_in
from torchstray.state import tags
from torchstray.state.tags import CPU

_ATEN = torch.ops.aten
# Graphs from `torch.export` and `torch.fx` call these in place of `Tensor.to`.
_MOVING_OPERATORS = (_ATEN.to, _ATEN.to.device, _ATEN.to.dtype_layout, _ATEN._to_copy, _ATEN._to_copy.default)

CONVERSIONS: tuple[Function, ...] = (
    Tensor.to,
    Tensor.cpu,
    Tensor.cuda,
    Tensor.type,
    Tensor.type_as,
    torch.tensor,
    torch.as_tensor,
    torch.asarray,
)
"""Functions whose first argument may come back on another device. Hooks do not see all that they do."""


def handlers() -> dict[Function, Handler]:
    return {
        Tensor.to: _to,
        **dict.fromkeys(_MOVING_OPERATORS, _to_by_operator),
        Tensor.cpu: _cpu,
        **{getattr(Tensor, name): _to_named_device for name in ("cuda", "xpu", "mtia", "ipu")},
        Tensor.type: _type,
        Tensor.type_as: _type_as,
        Tensor.reshape_as: _like_another,
        Tensor.copy_: _copy,
        foreach_copy_: _copy,
        Tensor.__setitem__: _set_item,
        Tensor.pin_memory: _pin_memory,
        Tensor.is_pinned: lambda machine, func, args, kwargs: tags.is_pinned(args[0]),
    }


def finish_transfer(
    machine: Machine, operation: str, source: Tensor, converted: Tensor | None, device: torch.device
) -> Tensor:
    """Finish moving `source` to another device. `converted` is what the same call gives on the CPU."""
    origin = machine.locate(source)
    # A copy is work for the accelerator, at whichever end that is.
    worker = device if machine.is_accelerator(device) else origin
    moved: Tensor = compute(machine, worker, _separated, (source, converted, device), {})
    if moved.grad_fn is not None:
        moved.grad_fn.register_hook(_unshare_gradients)
    if origin.type != "meta":
        machine.report_transfer(Operand(source, origin), Operand(moved, device))
    if device is CPU:
        machine.report_host_result(operation, [source], [moved])
    return moved


def type_name(tensor: Tensor, device: torch.device) -> str:
    """What `tensor.type()` gives on `device`."""
    with disable_torch_function():
        name = tensor.type()
    return name if device.type in ("cpu", "meta") else name.replace("torch.", f"torch.{device.type}.", 1)


def _separated(source: Tensor, converted: Tensor | None, device: torch.device) -> Tensor:
    """`converted`, or a copy of it, that is on `device` and shares no storage with `source`."""
    result = source if converted is None else converted
    if result is source or backing_storages(result)[:1] == backing_storages(source)[:1]:
        # `to` and not `clone`, so that it has the `grad_fn` of a real move.
        result = result.to(CPU, copy=True)
    unshare_parts(result, source)
    tags.tag_new(result, device)
    return result


def _unshare_gradients(gradients: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
    """The backward of a move within the CPU copies nothing, and one storage cannot be on two devices."""
    with disable_torch_function():
        return tuple(None if gradient is None else gradient.clone() for gradient in gradients)


def _move(
    machine: Machine, func: Function, source: Tensor, device: torch.device, convert: Callable[..., Tensor]
) -> Any:
    """`convert(real_device)` makes the call, with that in place of the simulated device."""
    if device.type == "meta":
        return convert(device)
    if machine.locate(source) is not device:
        return finish_transfer(machine, name_of(func), source, convert(CPU), device)
    result = convert(CPU)
    if result is not source and tags.tag_new(result, device):
        if device is CPU:
            machine.report_host_result(name_of(func), [source], [result])
        else:
            machine.operations += 1
    return result


def _to(machine: Machine, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    source, *rest = args
    kwargs = dict(kwargs)
    keyword = next((name for name in ("device", "tensor", "other") if name in kwargs), None)
    first = kwargs.pop(keyword) if keyword and not rest else rest.pop(0) if rest else None
    if isinstance(first, Tensor):
        device, rest = machine.locate(first), [first.dtype, *rest]
    elif isinstance(first, torch.device | str | int):
        device = machine.resolve(first)
    else:
        device, rest = machine.locate(source), rest if first is None else [first, *rest]
    return _move(machine, func, source, device, lambda real: func(source, real, *rest, **kwargs))


def _to_by_operator(machine: Machine, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    wanted = next((value for value in (*args, *kwargs.values()) if isinstance(value, torch.device)), None)
    # During backward it is a dispatch mode that calls them, with real devices.
    if wanted is None or (machine.thread.backward_device is not None and wanted == CPU):
        return run(machine, func, args, kwargs)

    def convert(real: torch.device) -> Any:
        positional = (real if value is wanted else value for value in args)
        return func(
            *positional, **{name: real if value is wanted else value for name, value in kwargs.items()}
        )

    return _move(machine, func, args[0], machine.resolve(wanted), convert)


def _cpu(machine: Machine, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _move(machine, func, args[0], CPU, lambda _: func(*args, **kwargs))


def _to_named_device(machine: Machine, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    kind = func.__name__
    source, *rest = args
    wanted = rest[0] if rest else kwargs.get("device")
    device = torch.device(kind, wanted) if isinstance(wanted, int) else torch.device(wanted or kind)
    if device.type != kind:
        raise RuntimeError(f"Invalid device, must be {kind} device")
    convert = partial(source.to, memory_format=kwargs.get("memory_format", torch.preserve_format))
    return _move(machine, func, source, machine.resolve(device), convert)


def _type(machine: Machine, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    source = args[0]
    wanted = args[1] if len(args) > 1 else kwargs.get("dtype")
    origin = machine.locate(source)
    if wanted is None:
        return type_name(source, origin)
    if wanted is Tensor:
        wanted = torch.empty(0, device=CPU).type()
    elif isinstance(wanted, type):
        wanted = f"{wanted.__module__}.{wanted.__name__.rpartition('.')[2]}"
    if not isinstance(wanted, str):
        return run(machine, func, args, kwargs)
    kind = next((kind for kind in BACKENDS if wanted.startswith(f"torch.{kind}.")), "cpu")
    device = origin if origin.type == kind else machine.resolve(kind)
    return _move(machine, func, source, device, lambda _: func(source, wanted.replace(f".{kind}.", ".")))


def _type_as(machine: Machine, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    other = args[1] if len(args) > 1 else kwargs["other"]
    return _move(machine, func, args[0], machine.locate(other), lambda _: func(*args, **kwargs))


def _like_another(machine: Machine, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return run_with(machine, args[:1], func, args, kwargs)


def _copy(machine: Machine, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    targets = tensors_in(args[:1])
    sources = tensors_in((*args[1:], *kwargs.values()))
    places = [machine.locate(tensor) for tensor in (*targets, *sources)]
    result = compute(machine, next(filter(machine.is_accelerator, places), CPU), func, args, kwargs)
    for target, source, device in zip(targets, sources, places, strict=False):
        if machine.is_accelerator(device) and target.layout is not torch.strided:
            # Copying into a sparse tensor gives it new storage.
            tags.tag(target, device)
        report_copy(machine, source, target)
        machine.report_overwrite(target)
    return result


def _set_item(machine: Machine, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    target, index, value = args
    run(machine, func, args, kwargs)
    # With a tensor in the index it is `index_put_`, which copies nothing between devices.
    if isinstance(value, Tensor) and not tensors_in((index,)) and value.dim() > 0:
        report_copy(machine, value, target)


def report_copy(machine: Machine, source: Tensor, target: Tensor) -> None:
    origin, device = machine.locate(source), machine.locate(target)
    if origin is not device and "meta" not in (origin.type, device.type):
        machine.report_transfer(Operand(source, origin), Operand(target, device))


def _pin_memory(machine: Machine, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    source = args[0]
    origin = machine.locate(source)
    if origin is not CPU:
        error = RuntimeError(f"cannot pin '{type_name(source, origin)}' only dense CPU tensors can be pinned")
        machine.refuse_operand(error, "pin_memory", Operand(source, origin), CPU)
    if tags.is_pinned(source):
        return source
    pinned = run_on(machine, CPU, Tensor.clone, (source,), {})
    tags.pin(pinned)
    return pinned
