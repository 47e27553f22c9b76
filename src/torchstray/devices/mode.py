"""The function mode through which every torch call of the program passes, and its fast path."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from torchstray.compat.backing import PLAIN_TYPES, untyped_storage
from torchstray.compat.frames import hide_our_frames
from torchstray.compat.function_modes import TransparentMode, has_own_torch_function
from torchstray.devices import machine as machines
from torchstray.devices.backend import Function
from torchstray.devices.calls import compute, natively, run, tag_results
from torchstray.devices.events import Failure
from torchstray.devices.machine import Machine
from torchstray.devices.missing_kernels import explain_missing_kernel
from torchstray.devices.placement import tensors_in
from torchstray.state.tags import CPU, tag_new_storage

_SCALARS = frozenset({int, float, bool, type(None), str, slice, type(...)})
_UNCLEAR = object()


class _Mode(TransparentMode):
    """It has no state, so a thread that outlives a simulation follows whichever one runs next, or none."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        machine = machines.running
        try:
            if machine is None:
                return func(*args, **(kwargs or {}))
            if types and not PLAIN_TYPES.issuperset(types) and has_own_torch_function(types):
                # torch now calls their override with this mode back on, and we see the calls that it makes.
                return NotImplemented
            handler = machine.handlers.get(func)
            if handler is natively and not kwargs:
                return func(*args)
            return (handler or _run_quickly)(machine, func, args, kwargs or {})
        except Exception as error:
            hide_our_frames(error)
            if machine is not None:
                explain_missing_kernel(machine, error, args)
                machine.report_failure(Failure(error, tensors_in((*args, *(kwargs or {}).values()))))
            raise


def _run_quickly(machine: Machine, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`run`, with a short cut for the common case: plain tensors, all on one accelerator."""
    key = machine.key
    device = common_tag(args, key, None)
    if kwargs:
        plain = "device" not in kwargs and "generator" not in kwargs and "pin_memory" not in kwargs
        device = common_tag(kwargs.values(), key, device) if plain else _UNCLEAR
    if device is None or device is CPU or device is _UNCLEAR:
        return run(machine, func, args, kwargs)
    result = compute(machine, device, func, args, kwargs)
    if type(result) is Tensor:
        try:
            storage = untyped_storage(result)
        except RuntimeError:
            pass
        else:
            if key not in storage.__dict__:
                tag_new_storage(storage, device)
            return result
    tag_results(result, device)
    return result


def common_tag(values: Iterable[Any], key: str, found: Any) -> Any:
    """The tag that all tensors in `values` share with `found`, None if there is no tensor, or `_UNCLEAR`."""
    for value in values:
        kind = type(value)
        if kind in PLAIN_TYPES:
            try:
                tag = untyped_storage(value).__dict__[key]
            except (KeyError, RuntimeError):
                return _UNCLEAR
            if tag is not found:
                if found is not None:
                    return _UNCLEAR
                found = tag
        elif kind not in _SCALARS:
            if isinstance(value, list | tuple):
                found = common_tag(value, key, found)
            elif isinstance(value, Tensor):
                return _UNCLEAR
    return found


MODE = _Mode()
