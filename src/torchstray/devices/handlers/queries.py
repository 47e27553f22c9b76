"""Questions about a tensor: those whose answer is the simulated device, and those that ignore it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchstray.compat.backing import untyped_storage
from torchstray.compat.driver import BINDINGS
from torchstray.compat.function_modes import parse_to, tensor_properties
from torchstray.compat.operators import PROFILER_MARKS
from torchstray.device_names import BACKENDS
from torchstray.devices.backend import Function, Handler
from torchstray.devices.calls import natively
from torchstray.devices.events import Mismatch, Operand
from torchstray.devices.machine import Machine
from torchstray.state import tags
from torchstray.state.tags import CPU

_METADATA = [
    "size",
    "dim",
    "ndimension",
    "numel",
    "nelement",
    "stride",
    "storage_offset",
    "element_size",
    "is_contiguous",
    "is_floating_point",
    "is_complex",
    "is_signed",
    "is_conj",
    "is_neg",
    "is_inference",
    "is_same_size",
    "is_set_to",
    "data_ptr",
    "untyped_storage",
    "requires_grad_",
    "retain_grad",
    "result_type",
    "_is_view",
    "_has_compatible_shallow_copy_type",
    "_set_grad_enabled",
]
_SHAPED_LIKE_ANOTHER = ("view_as", "expand_as", "resize_as_")
# These make a new tensor when they are read from a sparse one.
_COMPUTED_PROPERTIES = ("T", "H", "mT", "mH")


def handlers() -> dict[Function, Handler]:
    properties = tensor_properties()
    table: dict[Function, Handler] = dict.fromkeys(PROFILER_MARKS, natively)
    for name, descriptor in properties.items():
        if name not in _COMPUTED_PROPERTIES:
            table |= dict.fromkeys((descriptor.__get__, descriptor.__set__, descriptor.__delete__), natively)
    for owner in (Tensor, torch, BINDINGS):
        names = (*_METADATA, *_SHAPED_LIKE_ANOTHER)
        table |= {getattr(owner, name): natively for name in names if hasattr(owner, name)}
    table |= {properties[f"is_{kind}"].__get__: _about_device(partial(_is_of, kind)) for kind in BACKENDS}
    return table | {
        properties["device"].__get__: _about_device(lambda device: device),
        properties["is_cpu"].__get__: _about_device(lambda device: device is CPU),
        Tensor.get_device: _about_device(_index),
        torch.get_device: _about_device(_index),
        properties["grad"].__get__: _get_grad,
        properties["grad"].__set__: _set_grad,
        properties["_grad"].__get__: _get_grad,
        properties["_grad"].__set__: _set_grad,
        torch.device: _make_device,
        parse_to: _parse_to,
    }


def _about_device(answer: Callable[[torch.device], object]) -> Handler:
    def handler(machine: Machine, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return answer(_locate(machine, args[0]))

    return handler


def _locate(machine: Machine, tensor: Tensor) -> torch.device:
    """`Machine.locate`, made quick for a tensor with a tag on its own storage."""
    try:
        device: torch.device = untyped_storage(tensor).__dict__[machine.key]
    except (KeyError, RuntimeError):
        return machine.locate(tensor)
    return device


def _is_of(kind: str, device: torch.device) -> bool:
    return device.type == kind


def _index(device: torch.device) -> int:
    return -1 if device.index is None else device.index


def _get_grad(machine: Machine, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Autograd makes gradients in C++, so they get their tag here, where Python first sees them."""
    grad = func(*args)
    if grad is not None:
        tag_gradient(machine, grad, args[0])
    elif not args[0].is_leaf:
        machine.report_missing_gradient(args[0])
    return grad


def tag_gradient(machine: Machine, grad: Tensor, owner: Tensor) -> None:
    if type(grad) is Tensor:
        try:
            return tags.tag_storage(untyped_storage(grad), untyped_storage(owner).__dict__[machine.key])
        except (KeyError, RuntimeError):
            pass
    if (device := tags.tag_of(owner)) or machine.thread.backward_device is None:
        tags.tag(grad, device or CPU)
    return None


def _set_grad(machine: Machine, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensor, grad = args
    if not isinstance(grad, Tensor):
        return func(tensor, grad)
    owner = Operand(tensor, machine.locate(tensor))
    given = Operand(grad, machine.locate(grad))
    unknown = machine.thread.backward_device is not None and None in (tags.tag_of(tensor), tags.tag_of(grad))
    if given.device is not owner.device and not (unknown or tensor.is_meta or grad.is_meta):
        machine.refuse(Mismatch(_wrong_grad(owner, given), "grad", (owner, given), (given,), owner.device))
        grad = grad.clone()
    return func(tensor, grad)


def _wrong_grad(owner: Operand, given: Operand) -> RuntimeError:
    if owner.device.type == given.device.type:
        found = f"located on device with index '{given.device.index}'"
        wanted = f"located on device with index '{owner.device.index}'"
    else:
        found, wanted = f"with device type '{given.device.type}'", f"with device type '{owner.device.type}'"
    return RuntimeError(
        f"attempting to assign a gradient {found} to a tensor {wanted}. "
        "Please ensure that the gradient and the tensor are on the same device"
    )


def _make_device(machine: Machine, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    match (*args, *kwargs.values()):
        case (int(index),):
            return func(machine.backend.name, index)
    return func(*args, **kwargs)


def _parse_to(machine: Machine, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if type(kwargs.get("device")) is int:
        kwargs = kwargs | {"device": torch.device(machine.backend.name, kwargs["device"])}
    elif args and type(args[0]) is int:
        args = (torch.device(machine.backend.name, args[0]), *args[1:])
    device, *rest = func(*args, **kwargs)
    like = args[0] if args else kwargs.get("tensor")
    return (machine.locate(like) if isinstance(like, Tensor) else device, *rest)
