"""The stack of torch function modes, which torch keeps for each thread and offers no public way to read."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FunctionType, GetSetDescriptorType
from typing import Any

import torch
from torch._C import (
    _disabled_torch_function_impl,
    _get_function_stack_at,
    _is_torch_function_enabled,
    _is_torch_function_mode_enabled,
    _len_torch_function_stack,
    _pop_torch_function_stack,
    _push_on_torch_function_stack,
)
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext, _device_constructors

from torchstray.compat.backing import PLAIN_TYPES
from torchstray.compat.frames import hide_our_frames
from torchstray.compat.patching import Patch

parse_to = torch._C._nn._parse_to
"""How `Module.to` reads its arguments."""


class TransparentMode(TorchFunctionMode):
    """A mode that torch's Python code does not notice, once `transparency_patches` are applied."""


def is_on() -> bool:
    """Whether a transparent mode sees this thread's calls. A mode is off inside its own handler."""
    return _is_torch_function_mode_enabled() and (
        _is_on_top() or any(isinstance(mode, TransparentMode) for mode in _stack())
    )


@contextmanager
def switched_on(mode: TransparentMode) -> Iterator[None]:
    """Enter `mode` unless it is on already. Modes that were entered later and never left stay entered."""
    if mode in _stack():
        yield
        return
    _push_on_torch_function_stack(mode)
    try:
        yield
    finally:
        _replace_stack([other for other in _stack() if other is not mode])


@contextmanager
def switched_off() -> Iterator[None]:
    """Leave every transparent mode for a while. Unlike `unobserved`, this lets other modes work."""
    before = _stack()
    _replace_stack([mode for mode in before if not isinstance(mode, TransparentMode)])
    try:
        yield
    finally:
        _replace_stack(before)


def is_alone() -> bool:
    """Whether a transparent mode is on, and no other mode would miss the calls that it is spared."""
    return _len_torch_function_stack() == 1 and _is_torch_function_mode_enabled() and _is_on_top()


def has_own_torch_function(types: Iterable[type]) -> bool:
    """Whether one of `types` has a `__torch_function__` that has yet to see the call."""
    return _is_torch_function_enabled() and any(
        kind not in PLAIN_TYPES
        and getattr(kind, "__torch_function__", _disabled_torch_function_impl)
        is not _disabled_torch_function_impl
        for kind in types
    )


def without_dispatch(function: Any) -> Callable[..., Any]:
    """A function of `torch.nn.functional` that runs its own code, and does not hand the call to a mode."""
    names = function.__globals__ | {"has_torch_function_unary": lambda _: False}
    return FunctionType(function.__code__, names, argdefs=function.__defaults__)


def default_device() -> torch.device | None:
    """What `set_default_device` will give to a factory. Its mode is beneath ours, so it has not yet."""
    return next((mode.device for mode in reversed(_stack()) if isinstance(mode, DeviceContext)), None)


def chosen_default_device() -> torch.device | None:
    """The argument of this thread's last `set_default_device`."""
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return None if context is None else context.device


def factories() -> frozenset[Callable[..., Any]]:
    """The functions that follow the default device."""
    return frozenset(_device_constructors())


def tensor_properties() -> dict[str, GetSetDescriptorType]:
    """A mode sees `tensor.shape` as a call of `__get__` on one of these."""
    members = vars(torch._C.TensorBase).items()
    return {name: member for name, member in members if isinstance(member, GetSetDescriptorType)}


def transparency_patches() -> Iterator[Patch]:
    yield Patch(
        torch.overrides,
        "has_torch_function",
        _blind_check(),
        "Any mode turns off the fused path of TransformerEncoder and MultiheadAttention, changing values.",
    )
    yield Patch(
        torch.autograd,
        "has_torch_function",
        _blind_check(),
        "A mode is off inside a call that it handles, and it must be on in hooks and custom Functions.",
    )
    yield Patch(
        torch._tensor,
        "has_torch_function_unary",
        _has_torch_function_unary,
        "Printing, pickling and deepcopy are written in Python, and must see the simulated device.",
    )
    yield Patch(
        torch.nn.functional,
        "handle_torch_function",
        _handle_torch_function,
        "The original costs more than a small layer does.",
    )


def _stack() -> list[Any]:
    return [_get_function_stack_at(index) for index in range(_len_torch_function_stack())]


def _replace_stack(modes: list[Any]) -> None:
    for _ in range(_len_torch_function_stack()):
        _pop_torch_function_stack()
    for mode in modes:
        _push_on_torch_function_stack(mode)


def _is_on_top() -> bool:
    depth = _len_torch_function_stack()
    return depth > 0 and isinstance(_get_function_stack_at(depth - 1), TransparentMode)


def _blind_check() -> Callable[[Any], bool]:
    # A new function each time: Dynamo refuses to load if two names of its rule table hold one object.
    def has_torch_function(values: Any) -> bool:
        return torch._C._has_torch_function(values) and (
            not _is_on_top() or has_own_torch_function(map(type, values))
        )

    return has_torch_function


def _has_torch_function_unary(value: object) -> bool:
    return torch._C._has_torch_function_unary(value) and (
        not _is_on_top() or (type(value) not in PLAIN_TYPES and has_own_torch_function((type(value),)))
    )


_SIMPLE_TYPES = PLAIN_TYPES | {type(None)}


def _handle_torch_function(func: Any, relevant: Iterable[Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        if not (_is_torch_function_mode_enabled() and _SIMPLE_TYPES.issuperset(map(type, relevant))):
            return torch.overrides.handle_torch_function(func, relevant, *args, **kwargs)
        mode = _pop_torch_function_stack()
        try:
            if isinstance(mode, TransparentMode):
                return mode.__torch_function__(func, (), args, kwargs)  # type: ignore[no-untyped-call]
        finally:
            _push_on_torch_function_stack(mode)
        return torch.overrides.handle_torch_function(func, relevant, *args, **kwargs)
    except Exception as error:
        hide_our_frames(error)
        raise
