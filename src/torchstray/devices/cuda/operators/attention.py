"""What follows from CUDA's choice of kernel for attention: its errors, its layout and its derivatives."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import CheckpointError

from torchstray.compat.attention import (
    CPU_FUSED_NODE,
    differentiable_gradients,
    is_math_enabled,
    is_transformed,
)
from torchstray.compat.autograd import next_node_number, running_node
from torchstray.compat.backing import PLAIN_TYPES, backing_storages, storage_dict
from torchstray.compat.storage import disable_torch_function
from torchstray.devices.cuda.attention import (
    Attention,
    AttentionKernel,
    AttentionSettings,
    choose_kernel,
    obstacle,
)
from torchstray.devices.events import Cause, RefusedCall
from torchstray.devices.machine import Machine
from torchstray.devices.operator_hook import OperatorCall, OperatorHook, Proceed, ProgramCall, Stage
from torchstray.devices.refusals.backward import on_second_derivative, refusal_for_later

_NAME = "scaled_dot_product_attention"
_OPERATOR = torch.ops.aten.scaled_dot_product_attention
_CALLERS = frozenset(
    {F.scaled_dot_product_attention, F.multi_head_attention_forward, _OPERATOR, _OPERATOR.default}
)
_NO_DERIVATIVE = "derivative for aten::_scaled_dot_product_{}_attention_backward is not implemented"
_LAID_OUT_BY = "_torchstray_attention_kernel"
"""On the storage of an output that has other strides than the CPU gave it."""


class AttentionHook(OperatorHook):
    stage = Stage.REPLACE
    functions = _CALLERS | {Tensor.view}
    composites = frozenset({_NAME})

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._has_changed_strides = False

    def wants(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        return func is not Tensor.view or (self._has_changed_strides and _kernel_of(args[0]) is not None)

    def wants_backward(self, roots: Sequence[Tensor]) -> bool:
        return False

    def run_call(self, call: ProgramCall, proceed: Callable[[], Any]) -> Any:
        try:
            return proceed()
        except RuntimeError as error:
            kernel = call.func is Tensor.view and _kernel_of(call.args[0])
            if not kernel or "view size is not compatible" not in str(error):
                raise
            reason = f"Attention's {kernel} kernel gives its output other strides than the CPU does."
            self._machine.refuse_call(
                RefusedCall(error, Cause.VIEW, "view", call.args[:1], call.device, reason)
            )
        return call.args[0].reshape(*call.args[1:], *call.kwargs.values())

    def run_composite(self, call: OperatorCall, proceed: Proceed) -> Any:
        attention = Attention(*call.args, **call.kwargs)
        kernel = self._checked_kernel(attention, call.device) if _can_be_judged(attention) else None
        first_node = next_node_number()
        output = _with_math_enabled(partial(proceed, call))
        if kernel is None:
            return output
        if output.grad_fn is not None and output.grad_fn.name() == CPU_FUSED_NODE:
            output.grad_fn.register_hook(_allow_second_derivative)
        if output.dim() == 4:
            output = self._laid_out(output, kernel, attention.query)
        if output.requires_grad and kernel is not AttentionKernel.MATH:
            text = _NO_DERIVATIVE.format(kernel.lower())
            refuse = refusal_for_later(
                partial(RuntimeError, text), Cause.SECOND_DERIVATIVE, _NAME, call.device
            )
            on_second_derivative([output], first_node, refuse)
        return output

    def _checked_kernel(self, attention: Attention, device: torch.device) -> AttentionKernel | None:
        card, mask = self._machine.card, attention.attn_mask
        settings = AttentionSettings.current(card)
        kernel = choose_kernel(attention, settings, card)
        if kernel is None:
            error = RuntimeError("No available kernel. Aborting execution.")
            reasons = (
                f"The {each} kernel {obstacle(each, attention, settings, card)}." for each in settings.kernels
            )
            self._machine.refuse_call(
                RefusedCall(
                    error, Cause.ATTENTION_KERNEL, _NAME, attention.operands, device, " ".join(reasons)
                )
            )
        elif (
            kernel is AttentionKernel.EFFICIENT
            and mask is not None
            and mask.itemsize > attention.query.itemsize
        ):
            error = RuntimeError("invalid dtype for bias - should match query's dtype")
            self._machine.refuse_call(
                RefusedCall(error, Cause.MIXED_DTYPES, _NAME, [attention.query, mask], device)
            )
        return kernel

    def _laid_out(self, output: Tensor, kernel: AttentionKernel, query: Tensor) -> Tensor:
        """Efficient attention puts the sequence before the heads. Flash and cuDNN follow the query."""
        if kernel is AttentionKernel.EFFICIENT:
            order = [0, 2, 1, 3]
        elif kernel is AttentionKernel.MATH:
            order = [0, 1, 2, 3]
        elif 0 in query.stride():
            return output
        else:
            order = [*sorted(range(3), key=query.stride, reverse=True), 3]
        if (ordered := output.permute(order)).is_contiguous():
            return output
        output = ordered.contiguous().permute([order.index(dimension) for dimension in range(4)])
        storage_dict(backing_storages(output)[0])[_LAID_OUT_BY] = kernel
        self._has_changed_strides = True
        return output


def _can_be_judged(attention: Attention) -> bool:
    """Operands that disagree in dtype, or have no elements, never get as far as the choice of a kernel."""
    query, mask = attention.query, attention.attn_mask
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, query.dtype):
        return False
    return len({tensor.dtype for tensor in attention.operands}) == 1 and all(
        type(tensor) in PLAIN_TYPES and not (tensor.is_nested or is_transformed(tensor)) and tensor.numel()
        for tensor in attention.operands
    )


def _kernel_of(tensor: Tensor) -> AttentionKernel | None:
    return next((vars(storage).get(_LAID_OUT_BY) for storage in backing_storages(tensor)), None)


def _with_math_enabled(call: Callable[[], Tensor]) -> Tensor:
    """`sdpa_kernel` may leave only kernels that the CPU does not have."""
    if is_math_enabled():
        return call()
    torch.backends.cuda.enable_math_sdp(True)
    try:
        return call()
    finally:
        torch.backends.cuda.enable_math_sdp(False)


def _allow_second_derivative(gradients: Sequence[Tensor | None], given: Sequence[Tensor | None]) -> Any:
    """The CPU's fused kernel has none. Its gradients keep their values, and get the math kernel's graph."""
    if not torch.is_grad_enabled() or given[0] is None:
        return None
    with disable_torch_function():
        try:
            graphs = differentiable_gradients(running_node(), given[0])
        except CheckpointError:
            return None  # Checkpointing hands out each saved tensor only once.
        return tuple(
            None if gradient is None else gradient.detach() + (graph - graph.detach())
            for gradient, graph in zip(gradients, graphs, strict=True)
        )
