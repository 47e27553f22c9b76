"""Refusing the backward pass of one call, or its second derivative, whatever nodes the CPU makes of it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchstray.compat.autograd import next_node_number, nodes_from, running_node
from torchstray.compat.frames import Stack, current_stack
from torchstray.devices import machine as machines
from torchstray.devices.events import Cause, RefusedCall

_HAS_HOOK = "torchstray.second_derivative"


def refusal_for_later(
    make_error: Callable[[], Exception], cause: Cause, operation: str, device: torch.device
) -> Callable[..., None]:
    """A hook for an autograd node, which refuses in the name of the call that is running now."""
    return partial(_refuse, make_error, cause, operation, device, current_stack())


def on_backward(outputs: Sequence[Tensor], hook: Callable[..., None]) -> None:
    """Call `hook` when a gradient reaches one of a call's outputs."""
    for node in {output.grad_fn for output in outputs} - {None}:
        node.register_prehook(hook)  # type: ignore[union-attr]


def on_second_derivative(outputs: Sequence[Tensor], first_node: int, hook: Callable[..., None]) -> None:
    """Call `hook` when a gradient reaches what the backward pass of a call computed with `create_graph`."""
    on_backward(outputs, partial(_watch_gradients, first_node, hook))


def _refuse(
    make_error: Callable[[], Exception],
    cause: Cause,
    operation: str,
    device: torch.device,
    forward: Stack,
    *_: Any,
) -> None:
    if (machine := machines.running) is not None:
        machine.refuse_call(
            RefusedCall(make_error(), cause, operation, (), device, in_backward=True, forward=forward)
        )


def _watch_gradients(first_node: int, hook: Callable[..., None], _gradients: object) -> None:
    if torch.is_grad_enabled():
        for node in nodes_from([running_node()], since=first_node):
            if not node.metadata.get(_HAS_HOOK):
                node.metadata[_HAS_HOOK] = True
                node.register_hook(partial(_hook_new_nodes, next_node_number(), hook))


def _hook_new_nodes(
    first_node: int, hook: Callable[..., None], gradients: Sequence[Tensor | None], _given: object
) -> None:
    """A gradient that was only passed on belongs to a later call."""
    for gradient in gradients:
        if gradient is not None and (node := next(nodes_from([gradient.grad_fn], first_node), None)):
            node.register_prehook(hook)
