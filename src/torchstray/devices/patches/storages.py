"""Storages say where they are, and can be made on a device.

Saving, loading, pickling and deepcopy are written on top of that, and so need nothing more: a checkpoint is
an ordinary file that says `cuda:0`.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from torchstray.compat.backing import unwrap_storage
from torchstray.compat.function_modes import is_on
from torchstray.compat.patching import Patch
from torchstray.compat.storage import disable_torch_function
from torchstray.devices.backend import Function
from torchstray.devices.events import Operand
from torchstray.devices.machine import Machine
from torchstray.devices.mixing.storage import storage_elsewhere
from torchstray.devices.replacing import around, simulated_function
from torchstray.state import tags
from torchstray.state.tags import CPU

_REASON = "No mode sees the methods of a storage."


def patches() -> Iterator[Patch]:
    real_device: Any = UntypedStorage.device
    yield Patch(UntypedStorage, "device", property(simulated_function(real_device.__get__, _device)), _REASON)
    yield Patch(
        UntypedStorage, "__new__", staticmethod(simulated_function(UntypedStorage.__new__, _new)), _REASON
    )
    yield around(UntypedStorage, "clone", _clone, _REASON)
    for name in ("new", "__getitem__"):
        yield around(UntypedStorage, name, _derive, _REASON)
    yield around(UntypedStorage, "copy_", _copy, _REASON)
    yield around(Tensor, "set_", _set, "No mode sees it.")


def _device(machine: Machine, original: Function, storage: UntypedStorage) -> Any:
    # Where the mode is off, tensors give their real device, and storages must agree with them.
    return (is_on() and tags.storage_tag(storage)) or original(storage)


def _new(machine: Machine, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    wanted = kwargs.get("device")
    if wanted is None or not machine.is_accelerator(device := machine.resolve(wanted)):
        return original(*args, **kwargs)
    storage = original(*args, **kwargs | {"device": CPU})
    tags.tag_new_storage(storage, device)
    return storage


def _clone(machine: Machine, original: Function, storage: UntypedStorage) -> Any:
    """A deep copy of a stray is cured by changing the line that made the original."""
    copy = original(storage)
    if device := tags.storage_tag(storage):
        tags.tag_new_storage(copy, device)
        tags.inherit_site(copy, storage)
    return copy


def _derive(
    machine: Machine, original: Function, storage: UntypedStorage, /, *args: Any, **kwargs: Any
) -> Any:
    result = original(storage, *args, **kwargs)
    if isinstance(result, UntypedStorage) and (device := tags.storage_tag(storage)):
        tags.tag_new_storage(result, device)
    return result


def _copy(machine: Machine, original: Function, target: UntypedStorage, /, *args: Any, **kwargs: Any) -> Any:
    result = original(target, *args, **kwargs)
    source = args[0] if args else kwargs["src"]
    if isinstance(source, UntypedStorage) and is_on() and source.device != target.device:
        machine.report_transfer(_as_operand(source), _as_operand(target))
    return result


def _set(machine: Machine, original: Function, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    source = args[0] if args else kwargs.get("source")
    if isinstance(source, Tensor) or not is_on():
        return original(tensor, *args, **kwargs)
    operand = Operand(tensor, machine.locate(tensor))
    found = operand.device if source is None else _place_of(machine, source)
    if found is not operand.device and operand.device.type != "meta":
        machine.refuse_operand(storage_elsewhere(operand.device, found), "set_", operand, found)
    original(tensor, *args, **kwargs)
    # This is how `torch.load` makes a tensor.
    if tags.tag_new(tensor, found) and found is CPU:
        machine.report_host_result("set_", [], [tensor])
    return tensor


def _place_of(machine: Machine, storage: Any) -> torch.device:
    if isinstance(storage, torch.TypedStorage):
        storage = unwrap_storage(storage)
    return tags.storage_tag(storage) or machine.thread.backward_device or CPU


def _as_operand(storage: UntypedStorage) -> Operand:
    device = tags.interned(storage.device.type, storage.device.index)
    with disable_torch_function():
        return Operand(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage), device)
