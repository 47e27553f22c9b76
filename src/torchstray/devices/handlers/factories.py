"""Functions that make a tensor from nothing, or from data that may be anywhere."""

from typing import Any

import torch
from torch import Tensor

from torchstray.compat.backing import backing_storages
from torchstray.compat.function_modes import default_device, factories
from torchstray.compat.operators import nested_from_tensors
from torchstray.devices.backend import Function, Handler
from torchstray.devices.calls import name_of, run, run_on
from torchstray.devices.handlers.moves import finish_transfer
from torchstray.devices.machine import Machine
from torchstray.devices.placement import tensors_in
from torchstray.state import tags
from torchstray.state.tags import CPU

_CONVERTERS: tuple[Function, ...] = (torch.tensor, torch.as_tensor, torch.asarray)
_SPARSE_FACTORIES: tuple[Function, ...] = (
    torch.sparse_coo_tensor,
    torch.sparse_compressed_tensor,
    torch.sparse_csr_tensor,
    torch.sparse_csc_tensor,
    torch.sparse_bsr_tensor,
    torch.sparse_bsc_tensor,
)


class DefaultTensorType:
    """Where `set_default_tensor_type` has said that new tensors go."""

    on_accelerator = False


def handlers() -> dict[Function, Handler]:
    return {
        **dict.fromkeys(factories(), _from_nothing),
        **dict.fromkeys(_CONVERTERS, _from_data),
        **dict.fromkeys(_SPARSE_FACTORIES, _sparse),
        Tensor.new_tensor: _new_tensor,
        nested_from_tensors: _nested_from_tensors,
    }


def _target(machine: Machine, kwargs: dict[str, Any]) -> torch.device | None:
    """The device that the call or `set_default_device` asks for."""
    wanted = kwargs.get("device")
    if wanted is None:
        wanted = default_device()
    return None if wanted is None else machine.resolve(wanted)


def default_place(machine: Machine) -> torch.device:
    return machine.resolve(machine.current) if machine.part(DefaultTensorType).on_accelerator else CPU


def _from_nothing(machine: Machine, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    device = _target(machine, kwargs)
    if device is None and kwargs.get("out") is not None:
        return run(machine, func, args, kwargs)
    return run_on(machine, device or default_place(machine), func, args, kwargs | {"device": CPU})


def _from_data(machine: Machine, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    data = args[0] if args else kwargs.get("data", kwargs.get("obj"))
    device = _target(machine, kwargs)
    if device is None:
        device = machine.locate(data) if isinstance(data, Tensor) else default_place(machine)
    return _convert(machine, device, data, func, args, kwargs)


def _new_tensor(machine: Machine, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    wanted = kwargs.get("device")
    device = machine.locate(args[0]) if wanted is None else machine.resolve(wanted)
    return _convert(machine, device, args[1] if len(args) > 1 else kwargs.get("data"), func, args, kwargs)


def _convert(
    machine: Machine,
    device: torch.device,
    data: object,
    func: Function,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Run a call that makes a tensor of `data` on `device`, and copies only if it has to."""
    if device.type == "meta":
        return func(*args, **kwargs | {"device": device})
    kwargs = kwargs | {"device": CPU}
    if isinstance(data, Tensor):
        if machine.locate(data) is device:
            return run_on(machine, device, func, args, kwargs)
        return finish_transfer(machine, name_of(func), data, func(*args, **kwargs), device)
    if device is CPU:
        return run_on(machine, CPU, func, args, kwargs)
    # As on real hardware, the values are put together on the CPU and then uploaded.
    staged = func(*args, **{name: value for name, value in kwargs.items() if name != "pin_memory"})
    tags.tag_new(staged, CPU)
    return _as_leaf_like(staged, finish_transfer(machine, name_of(func), staged.detach(), None, device))


def _sparse(machine: Machine, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A sparse tensor shares the storage of its parts, so those that are elsewhere are moved first."""
    parts = tensors_in((*args, *kwargs.values()))
    device = _target(machine, kwargs) or (machine.locate(parts[-1]) if parts else default_place(machine))

    def moved(value: Any) -> Any:
        if isinstance(value, Tensor) and backing_storages(value) and machine.locate(value) is not device:
            return finish_transfer(machine, name_of(func), value, None, device)
        return value

    if device.type != "meta":
        args, kwargs = tuple(map(moved, args)), {name: moved(value) for name, value in kwargs.items()}
    return run_on(machine, device, func, args, kwargs | {"device": CPU})


def nested_from_list(machine: Machine, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A strided nested tensor copies its parts from anywhere. By default it is where the first is."""
    first = args[0][0] if isinstance(args[0], list | tuple) and args[0] else None
    if kwargs.get("device") is not None:
        device = machine.resolve(kwargs["device"])
    else:
        device = machine.locate(first) if isinstance(first, Tensor) else default_place(machine)
    return run_on(machine, device, func, args, kwargs | {"device": CPU})


def _nested_from_tensors(
    machine: Machine, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    options = dict(zip(("dtype", "layout", "device", "pin_memory"), args[1:], strict=False))
    return nested_from_list(machine, func, args[:1], options | kwargs)


def _as_leaf_like(staged: Tensor, uploaded: Tensor) -> Tensor:
    return uploaded.requires_grad_() if staged.requires_grad else uploaded
