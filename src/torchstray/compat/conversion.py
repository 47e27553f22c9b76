"""How `nn.Module` converts its tensors. `to`, `cuda`, `half` and the like all end in `_apply`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from torchstray.compat import parameters
from torchstray.compat.storage import disable_torch_function

Convert = Callable[[Tensor], Tensor]

APPLY = "_apply"
"""The one method that a parent's move calls on a child."""

_HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")


class _Catcher(nn.Module):
    def _apply(self, fn: Convert, recurse: bool = True) -> Any:
        return fn


def conversion_of(method: str, *args: Any, **kwargs: Any) -> Convert:
    """What `nn.Module.<method>` would do to each tensor. Raises torch's own error for wrong arguments."""
    convert: Convert = getattr(_Catcher(), method)(*args, **kwargs)
    return convert


def apply_to(module: nn.Module, convert: Convert) -> None:
    """Convert a module as its parent would."""
    module._apply(convert)


def method_behind(convert: Convert) -> str | None:
    """The method of `nn.Module` that made this conversion, such as `to_empty`."""
    owner, _, rest = getattr(convert, "__qualname__", "").partition(".")
    return rest.partition(".")[0] if owner == "Module" else None


@contextmanager
def parameters_left_in_place() -> Iterator[None]:
    """Stop `_apply` from rewrapping or swapping a parameter that comes back from the conversion as it is."""
    flags = torch.__future__
    overwrites = flags.get_overwrite_module_params_on_conversion()
    swaps = flags.get_swap_module_params_on_conversion()
    if not overwrites and not swaps:  # Nothing is set, so moves in several threads cannot disturb each other.
        yield
        return
    flags.set_overwrite_module_params_on_conversion(False)
    flags.set_swap_module_params_on_conversion(False)
    try:
        yield
    finally:
        flags.set_overwrite_module_params_on_conversion(overwrites)
        flags.set_swap_module_params_on_conversion(swaps)


def is_wrapper(tensor: Tensor) -> bool:
    """Whether it is a subclass that manages inner tensors by itself, as DTensor does."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def base_of(view: Tensor) -> Tensor | None:
    """The tensor to which autograd sends a view's gradient."""
    with disable_torch_function():
        return view._base


def overwrite(leaf: Tensor, value: Tensor) -> None:
    """Make the object `leaf` stand for `value`, also on XLA, lazy and meta, where `.data =` is refused."""
    if is_wrapper(leaf) or is_wrapper(value):
        kind = nn.Parameter if isinstance(leaf, nn.Parameter) else Tensor.requires_grad_
        torch.utils.swap_tensors(leaf, kind(value.detach(), leaf.requires_grad))
    elif parameters.can_take_data(leaf, value):
        leaf.data = value
    else:
        _swap(leaf, value.detach().requires_grad_(leaf.requires_grad))


def _swap(leaf: Tensor, replacement: Tensor) -> None:
    with disable_torch_function():
        try:
            # The swap exchanges these two as well, and they should stay as they are.
            replacement.__class__, replacement.__dict__ = type(leaf), vars(leaf)
            torch.utils.swap_tensors(leaf, replacement)
        except (RuntimeError, TypeError):
            # It refuses a tensor that has a view or a weak reference. Here a view just keeps the old memory.
            torch._C._swap_tensor_impl(leaf, replacement)
        for name in _HOOK_TABLES:
            if hooks := getattr(leaf, name):
                setattr(leaf, name, hooks)  # Setting a table is what attaches it to the new tensor.
