"""Hearing of what happens to any module or optimizer, where torch has no public hook for it."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import Tensor, nn

from torchstray.compat.patching import Patch
from torchstray.compat.storage import disable_torch_function

Around = Callable[..., AbstractContextManager[object]]


def around(kind: type, method: str, context: Around, reason: str) -> Patch:
    """Run `kind.method` inside `context`, which is given the same arguments."""
    original = getattr(kind, method)

    @functools.wraps(original)
    def observed(*args: Any, **kwargs: Any) -> Any:
        with context(*args, **kwargs):
            return original(*args, **kwargs)

    return Patch(kind, method, observed, reason)


def around_moves(context: Around) -> Patch:
    return around(
        nn.Module, "_apply", context, "`to`, `cuda`, `half` and `to_empty` all end here, and fire no hook."
    )


def overrides_move(module: nn.Module) -> bool:
    """Whether a move of this module runs code other than torch's own."""
    kind = type(module)
    return (
        "_apply" in vars(module)
        or kind.to is not nn.Module.to
        or (kind._apply is not nn.Module._apply and kind._apply is not nn.RNNBase._apply)
    )


@contextmanager
def hooks_registered_anew(tensor: Tensor) -> Iterator[None]:
    """A simulation wraps a gradient hook as it is registered, and only a private table lists older ones."""
    with disable_torch_function():
        table = tensor._backward_hooks or {}
    hooks = dict(table)
    table.clear()
    try:
        for hook in hooks.values():
            tensor.register_hook(hook)
        yield
    finally:
        table.clear()
        table.update(hooks)
