"""Autograd's nodes, custom Functions, and the engine's own view of a running backward pass."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from torchstray.compat.storage import disable_torch_function

_SHOWS_PACKED_TENSORS = hasattr(torch._C._autograd.SavedTensor, "data")

running_node = torch._C._current_autograd_node
"""The node that this thread is running, or None."""

running_pass = torch._C._current_graph_task_id
"""A number that is different for each backward pass."""

next_node_number = torch._C._autograd._get_sequence_nr
"""Each thread numbers its nodes in the order in which it makes them."""


def nodes_behind(tensors: Iterable[Tensor], since: int | None = None) -> Iterator[Any]:
    """The graph that made `tensors`. With `since`, only the operations from that number on, and no leaves."""
    with disable_torch_function():
        return nodes_from([tensor.grad_fn for tensor in tensors], since)


def nodes_from(nodes: Iterable[Any], since: int | None = None) -> Iterator[Any]:
    """As `nodes_behind`, from these nodes on."""
    pending = list(nodes)
    seen: set[Any] = {None}
    while pending:
        node: Any = pending.pop()
        if node not in seen and (since is None or since <= node._sequence_nr() < next_node_number()):
            seen.add(node)
            yield node
            pending += (parent for parent, _ in node.next_functions)


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def saved_by(node: Any, *, may_have_hooks: bool) -> Iterator[Tensor]:
    """The tensors that a node still keeps for backward. It runs no hook, so nothing is recomputed.

    Older versions show a saved tensor only by unpacking it. There, none is found if it may have a hook.
    """
    if may_have_hooks and not _SHOWS_PACKED_TENSORS:
        return
    kind: Any = type(node)
    for name in _saved_names(kind):
        try:
            saved = getattr(node, name if _SHOWS_PACKED_TENSORS else name.removeprefix("_raw"), None)
        except RuntimeError:  # It was freed by backward.
            continue
        for each in saved if isinstance(saved, tuple) else [saved]:
            tensor = getattr(each, "data", None) if _SHOWS_PACKED_TENSORS else each
            if isinstance(tensor, Tensor):
                yield tensor


@cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def custom_node(tensor: Tensor) -> Any:
    """The `ctx` of the custom Function that made `tensor`, or None."""
    node = tensor.grad_fn
    return node if isinstance(node, BackwardCFunction) else None


def accumulating_leaf() -> Tensor | None:
    """The leaf whose gradient the engine is about to accumulate, if that is what it is doing."""
    return getattr(running_node(), "variable", None)


def unbound_apply() -> Any:
    """`Function.apply`, to bind with `__get__`: a classmethod up to torch 2.13, then a C descriptor."""
    return vars(torch.autograd.Function)["apply"]
