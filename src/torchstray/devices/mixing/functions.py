"""The checks that torch makes before it chooses a backend, and so on every accelerator."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from torchstray.compat.operators import pad_sequence
from torchstray.devices.mixing.calls import (
    Call,
    FunctionRule,
    Refusal,
    Rule,
    accept,
    agree,
    first_of,
    follow_first,
)


def _recurrence(call: Call) -> Refusal | None:
    """`torch.lstm` and the like take (input, hx, params), or (data, batch_sizes, hx, params) if packed."""
    packed = not isinstance(call.values.get("fourth"), bool)
    hidden, parameters = ("third", "fourth") if packed else ("second", "third")
    for name, role in ((hidden, "hidden"), (parameters, "parameter")):
        message = f"Input and {role} tensors are not at the same device, found input tensor at {{0}} and "
        if refusal := agree("input", name, message=f"{message}{role} tensor at {{1}}")(call):
            return refusal
    return None


def _inner(call: Call) -> Refusal | None:
    types = list(dict.fromkeys(argument.device.type for argument in call.without("out").arguments))
    if len(types) < 2:
        return None
    return Refusal(
        f"Expected tensor to have {types[0]} DeviceType, but got tensor with {types[1]} DeviceType "
        "(while checking arguments for inner())",
        call.arguments,
    )


def _gradient(call: Call) -> Refusal | None:
    """A 0-dim spacing is read as a number."""
    message = "torch.gradient expected each tensor to be on the same device, but got devices {0} and {1}!"
    return agree(message=message)(
        call.having(argument for argument in call.arguments if argument.tensor.dim())
    )


def _each(names: str, parameters: str, rule: Rule) -> dict[Callable[..., Any], FunctionRule]:
    """A rule for each of these functions, and for the method of the same name."""
    functions = (getattr(owner, name, None) for name in names.split() for owner in (torch, Tensor))
    return dict.fromkeys(filter(None, functions), FunctionRule(tuple(parameters.split()), rule))


def _window(name: str) -> Rule:
    text = " input and window must be on the same device but got self on {input} and window on {window}"
    return agree("input", "window", message=name + text)


def _result_beside_input(name: str) -> FunctionRule:
    text = (
        ": Expected result and input tensors to be on the same device, but got result on {1} and input on {0}"
    )
    return FunctionRule(("input",), agree("input", "out", message=name + text))


_ALONG_DIM = (
    "Expected tensor to have {0} Device, but got tensor with {1} Device "
    "(while checking arguments for torch.take_along_dim():)"
)
_ATTENTION = agree(
    "query",
    "key",
    "value",
    message="Expected query, key, and value to have the same device type, but got query.device: {query} "
    "key.device: {key} and value.device: {value} instead.",
)
_MULTI_DOT = (
    "multi_dot(): all tensors must be on the same device but tensor 0 is on {0} and tensor {at} on {1}"
)
_QUANTILE = first_of(
    agree("input", "q", message="quantile() q tensor must be on the same device as the input tensor"),
    agree("input", "out", message="quantile() out tensor must be on the same device as the input tensor"),
)

FUNCTIONS: dict[Callable[..., Any], FunctionRule] = {
    **_each("lstm gru rnn_tanh rnn_relu", "input second third fourth", first_of(_recurrence, accept)),
    **_each(
        "meshgrid cartesian_prod", "", agree(message="meshgrid expects all tensors to have the same device")
    ),
    **_each("take_along_dim", "input indices", agree(message=_ALONG_DIM)),
    **_each("quantile nanquantile", "input q", _QUANTILE),
    **_each("stft", "input n_fft hop_length win_length window", _window("stft")),
    **_each("istft", "input n_fft hop_length win_length window", _window("istft")),
    # It moves the targets to the log-probabilities, and the lengths to wherever it needs them.
    **dict.fromkeys([torch.ctc_loss, F.ctc_loss], FunctionRule(("log_probs",), follow_first)),
    F.scaled_dot_product_attention: FunctionRule(("query", "key", "value"), _ATTENTION),
    torch.linalg.multi_dot: FunctionRule(("tensors",), agree("tensors", message=_MULTI_DOT)),
    **{
        getattr(torch.linalg, name.removeprefix("linalg.")): _result_beside_input(name)
        for name in (
            "linalg.cond",
            "linalg.matrix_norm",
            "linalg.vecdot",
            "matrix_power",
            "tensorinv",
        )
    },
    pad_sequence: FunctionRule(("sequences",), follow_first),
    **_each("gradient", "input", _gradient),
    **_each("inner", "input", _inner),
}
