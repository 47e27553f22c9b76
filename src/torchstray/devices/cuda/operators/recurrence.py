"""What cuDNN demands of recurrent layers. The null driver cannot start it, so this is from torch's source."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchstray.compat.autograd import next_node_number
from torchstray.compat.operators import RECURRENT_OVERLOADS, arguments_by_name
from torchstray.devices.events import Cause, RefusedCall
from torchstray.devices.machine import Machine
from torchstray.devices.operator_hook import OperatorCall, OperatorHook, Proceed, Stage
from torchstray.devices.placement import tensors_in
from torchstray.devices.refusals.backward import on_backward, on_second_derivative, refusal_for_later
from torchstray.devices.refusals.facts import family_of

_CALLERS = frozenset({torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu})
_IN_EVAL_MODE = partial(RuntimeError, "cudnn RNN backward can only be called in training mode")
_SECOND_DERIVATIVE = partial(
    NotImplementedError,
    "the derivative for '_cudnn_rnn_backward' is not implemented. "
    "Double backwards is not supported for CuDNN RNNs due to limitations in the CuDNN API.",
)


class RecurrenceHook(OperatorHook):
    stage = Stage.CHECK
    functions = _CALLERS
    composites = frozenset(RECURRENT_OVERLOADS)

    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def wants_backward(self, roots: Sequence[Tensor]) -> bool:
        return False

    def run_composite(self, call: OperatorCall, proceed: Proceed) -> Any:
        if not self._uses_cudnn(call.args[0]):
            return proceed(call)
        layer, arguments = family_of(call.operator), arguments_by_name(call.operator, call.args, call.kwargs)
        for name, state in zip(("hx", "cx"), tensors_in([arguments["hx"]]), strict=False):
            if not state.is_contiguous():
                error = RuntimeError(f"rnn: {name} is not contiguous")
                self._machine.refuse_call(
                    RefusedCall(error, Cause.NOT_CONTIGUOUS, layer, [state], call.device)
                )
        first_node = next_node_number()
        outputs = proceed(call)
        if outputs[0].requires_grad and arguments["train"]:
            refuse = refusal_for_later(_SECOND_DERIVATIVE, Cause.SECOND_DERIVATIVE, layer, call.device)
            on_second_derivative(outputs, first_node, refuse)
        elif outputs[0].requires_grad:
            on_backward(outputs, refusal_for_later(_IN_EVAL_MODE, Cause.EVAL_MODE, layer, call.device))
        return outputs

    def _uses_cudnn(self, sequence: Tensor) -> bool:
        has_dtype = sequence.dtype in (torch.float16, torch.float32, torch.float64) or (
            sequence.dtype is torch.bfloat16 and self._machine.card.major >= 8
        )
        return bool(torch.backends.cudnn.enabled) and has_dtype and sequence.numel() > 0
