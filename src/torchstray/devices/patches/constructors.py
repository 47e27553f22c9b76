"""Constructors that no mode sees: `from_numpy`, `torch.Tensor(3)`, `torch.cuda.FloatTensor` and the like."""

import sys
from collections.abc import Iterator
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, UntypedStorage

from torchstray.compat import internals
from torchstray.compat.backing import untyped_storage
from torchstray.compat.function_modes import is_on, switched_off
from torchstray.compat.patching import Patch
from torchstray.compat.storage import disable_torch_function
from torchstray.device_names import BACKENDS
from torchstray.devices import machine as machines
from torchstray.devices.backend import Function
from torchstray.devices.events import Operand
from torchstray.devices.handlers.aliases import aliased
from torchstray.devices.handlers.factories import DefaultTensorType, default_place, nested_from_list
from torchstray.devices.handlers.moves import finish_transfer
from torchstray.devices.machine import Machine
from torchstray.devices.notices import warn_once
from torchstray.devices.replacing import around, around_internal, simulated_function
from torchstray.state import tags
from torchstray.state.tags import CPU

_REASON = "No mode sees it make a tensor."
_LEGACY_CUDA = (
    "The torch.cuda.*DtypeTensor constructors are no longer recommended. "
    "It's best to use methods such as torch.tensor(data, dtype=*, device='cuda') to create tensors."
)


class _TensorType(type):
    """The class of a stand-in for `torch.FloatTensor` or the like."""

    real: Any
    on_cpu: Any
    """The real type for the same dtype and layout on the CPU."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return simulated_function(cls.real, cls._construct)(*args, **kwargs)

    def __instancecheck__(cls, value: object) -> bool:
        machine = machines.running
        if machine is None or not isinstance(value, Tensor) or not is_on():
            return isinstance(value, cls.real)
        return isinstance(value, cls.on_cpu) and machine.locate(value).type == cls._device_type()

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.real, name)

    def __eq__(cls, other: object) -> bool:
        return bool(cls.real is (other.real if isinstance(other, _TensorType) else other))

    def __hash__(cls) -> int:
        return hash(cls.real)

    def __repr__(cls) -> str:
        return repr(cls.real)

    def _device_type(cls) -> str:
        return _device_type_of(cls.real)

    def _construct(cls, machine: Machine, real: Function, /, *args: Any, **kwargs: Any) -> Tensor:
        device = machine.resolve(kwargs.pop("device", None) or cls._device_type())
        if device.type != cls._device_type():
            raise RuntimeError(
                f"legacy constructor expects device type: {cls._device_type()} "
                f"but device type: {device.type} was passed"
            )
        if device.type == "cuda":
            warn_once(machine, _LEGACY_CUDA)
        if cls.real.is_sparse and len(args) > 1 and isinstance(args[1], Tensor) and is_on():
            return _sparse_of(machine, cls, *args)
        if len(args) == 1 and isinstance(args[0], Tensor) and is_on():
            source = aliased(machine, cls.real.__name__, args[0], cls.real.dtype, device)
            args, device = (source,), machine.locate(source)
        return _place(machine, cls.real.__name__, cls.on_cpu(*args, **kwargs), device)


def _sparse_of(machine: Machine, kind: _TensorType, indices: Tensor, values: Tensor, *size: Any) -> Tensor:
    """A sparse tensor is where its values are, whatever the device of the type that is called."""
    name, device, found = kind.real.__name__, machine.locate(values), machine.locate(indices)
    if found is not device:
        error = RuntimeError(f"device of indices ({found}) must match device of values ({device})")
        machine.refuse_operand(error, name, Operand(indices, found), device)
        indices = indices.to(device)
    sparse: Tensor = kind.on_cpu(indices, values, *size)
    tags.tag_new(sparse, device)
    return sparse


def patches() -> Iterator[Patch]:
    for name in ("from_numpy", "frombuffer"):
        yield around(torch, name, _on_host, _REASON)
    for owner in (torch, torch.utils.dlpack):
        yield around(owner, "from_dlpack", _from_dlpack, _REASON)
        yield around(owner, "to_dlpack", _to_dlpack, "Its capsule names the real device.")
    yield Patch(Tensor, "__init__", simulated_function(lambda *args, **kwargs: None, _init), _REASON)
    wrapper = internals.MAKE_WRAPPER
    yield Patch(
        Tensor, wrapper.name, staticmethod(simulated_function(wrapper.value, _make_wrapper)), wrapper.reason
    )
    yield around_internal(internals.SET_DEFAULT_TENSOR_TYPE, _set_default_type)
    yield around_internal(internals.DEFAULT_DEVICE_TYPE, _default_device_type)
    yield around_internal(internals.NESTED_TENSOR, _nested_tensor)
    yield from _tensor_types()


def _tensor_types() -> Iterator[Patch]:
    real_types = {f"{real.__module__}.{real.__name__}": real for real in internals.TENSOR_CLASSES.value}
    for name, real in real_types.items():
        members = {
            "real": real,
            "on_cpu": real_types[name.replace(f".{_device_type_of(real)}", "")],
            "__module__": real.__module__,
        }
        # C++ knows a tensor type by its dotted name, so `x.type(stand_in)` also works after the simulation.
        yield Patch(sys.modules[real.__module__], real.__name__, _TensorType(name, (), members), _REASON)


def _device_type_of(tensor_type: Any) -> str:
    return next((kind for kind in BACKENDS if getattr(tensor_type, f"is_{kind}", False) is True), "cpu")


def _place(machine: Machine, operation: str, tensor: Tensor, device: torch.device) -> Tensor:
    """Put a tensor that was just made on the CPU, or that shares the storage of an argument, on `device`."""
    if not is_on():
        return tensor
    with disable_torch_function():
        if tags.tag_new(tensor, CPU) and device is CPU:
            machine.report_host_result(operation, [], [tensor])
        return (
            tensor
            if machine.locate(tensor) is device
            else finish_transfer(machine, operation, tensor, None, device)
        )


def _on_host(machine: Machine, original: Function, /, *args: Any, **kwargs: Any) -> Tensor:
    return _place(machine, original.__name__, original(*args, **kwargs), CPU)


class _Exported(WeakValueDictionary[int, UntypedStorage]):
    """The storages that `to_dlpack` gave away, by the tensor's address. It is a part of the machine."""


def _to_dlpack(machine: Machine, original: Function, /, tensor: Tensor, **kwargs: Any) -> Any:
    capsule = original(tensor, **kwargs)
    machine.part(_Exported)[tensor.data_ptr()] = untyped_storage(tensor)
    return capsule


def _from_dlpack(machine: Machine, original: Function, /, source: Any, **kwargs: Any) -> Any:
    if isinstance(source, Tensor) and machine.is_accelerator(tags.device_of(source)):
        return source.detach().to(kwargs.get("device"), copy=bool(kwargs.get("copy")))
    tensor = original(source, **kwargs)
    exported = machine.part(_Exported).get(tensor.data_ptr())
    if exported is not None and (device := tags.storage_tag(exported)):
        tags.tag_new(tensor, device)
    return tensor


def _nested_tensor(machine: Machine, original: Function, /, parts: Any, **options: Any) -> Any:
    if not is_on():
        return original(parts, **options)
    with switched_off():
        return nested_from_list(machine, original, (parts,), options)


def _init(machine: Machine, original: Function, tensor: Tensor, /, *args: Any, **kwargs: Any) -> None:
    # A Parameter, or a subclass, wraps data that was made elsewhere.
    if type(tensor) is Tensor and not (args and isinstance(args[0], Tensor)) and is_on():
        device = default_place(machine)
        if tags.tag_new(tensor, device) and device is CPU:
            machine.report_host_result("Tensor", [], [tensor])


def _make_wrapper(machine: Machine, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Its `device` can be in one of several positions."""
    wanted = next((value for value in args if isinstance(value, torch.device)), kwargs.get("device"))
    if wanted is None or torch.device(wanted).type != machine.backend.name:
        return original(*args, **kwargs)
    args = tuple(CPU if value is wanted else value for value in args)
    with disable_torch_function():
        wrapper = original(*args, **(kwargs | {"device": CPU} if "device" in kwargs else kwargs))
        # Not by way of the tensor, whose constructor has yet to give it its parts.
        tags.tag_new_storage(untyped_storage(wrapper), machine.resolve(wanted))
    return wrapper


def _set_default_type(machine: Machine, original: Function, tensor_type: Any) -> None:
    on_accelerator = machine.resolve(_device_type_of(tensor_type)) is not CPU
    if on_accelerator:
        tensor_type = getattr(torch, tensor_type.__name__.rpartition(".")[2])
    original(tensor_type.real if isinstance(tensor_type, _TensorType) else tensor_type)
    machine.part(DefaultTensorType).on_accelerator = on_accelerator


def _default_device_type(machine: Machine, original: Function) -> Any:
    return machine.backend.name if machine.part(DefaultTensorType).on_accelerator else original()
