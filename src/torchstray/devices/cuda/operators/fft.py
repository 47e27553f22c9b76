"""Fourier transforms of 16-bit tensors, which the CPU never takes and cuFFT takes at some sizes."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from torchstray.compat.backing import PLAIN_TYPES
from torchstray.compat.operators import arguments_by_name, is_operator
from torchstray.devices.calls import name_of
from torchstray.devices.events import Cause, RefusedCall
from torchstray.devices.machine import Machine
from torchstray.devices.operator_hook import OperatorCall, OperatorHook, Proceed, ProgramCall, Stage
from torchstray.devices.refusals.facts import family_of
from torchstray.devices.refusals.widening import WIDER, narrower, recast

_TRANSFORMS = frozenset(
    getattr(torch.fft, f"{direction}{kind}fft{dimensions}")
    for direction in ("", "i")
    for kind in ("", "r", "h")
    for dimensions in ("", "2", "n")
) | {torch.stft, torch.istft, Tensor.stft, Tensor.istft}
_KERNELS = ("_fft_r2c", "_fft_c2c", "_fft_c2r")
_NOT_A_POWER = (
    "cuFFT only supports dimensions whose sizes are powers of two when computing in half precision, "
    "but got a signal size of{}"
)
_OLD_CARD = (
    "cuFFT doesn't support signals of half type with compute capability less than SM_53, "
    "but the device containing input half tensor only has SM_{0.major}{0.minor}"
)


class _ThreadState(threading.local):
    transform: ProgramCall | None = None
    """The transform in half precision that is being computed in float32."""


class FftHook(OperatorHook):
    stage = Stage.CHECK
    functions = _TRANSFORMS

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._thread = _ThreadState()

    def wants(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        return bool(args) and type(args[0]) in PLAIN_TYPES and args[0].dtype in WIDER

    def wants_backward(self, roots: Sequence[Tensor]) -> bool:
        return False

    def run_call(self, call: ProgramCall, proceed: Callable[[], Any]) -> Any:
        signal, window = call.args[0], call.kwargs.get("window")
        if "out" in call.kwargs or (window is not None and window.dtype not in WIDER):
            return proceed()
        is_half = signal.dtype is not torch.bfloat16
        if not is_half and not _promotes_bfloat16():
            self._refuse(call, RuntimeError("Unsupported dtype BFloat16"))
        self._thread.transform = call if is_half else None
        try:
            result = call.func(*recast(call.args, WIDER), **recast(call.kwargs, WIDER))
        finally:
            self._thread.transform = None
        return recast(result, narrower(torch.float16)) if is_half else result

    def run(self, call: OperatorCall, proceed: Proceed) -> Any:
        transform, card = self._thread.transform, self._machine.card
        if transform is not None and is_operator(call.operator) and family_of(call.operator) in _KERNELS:
            arguments = arguments_by_name(call.operator, call.args, call.kwargs)
            sizes = [call.args[0].size(dimension) for dimension in arguments["dim"]]
            sizes[-1] = arguments.get("last_dim_size", sizes[-1])
            if (card.major, card.minor) < (5, 3):
                self._refuse(transform, RuntimeError(_OLD_CARD.format(card)))
            elif any(size & (size - 1) for size in sizes):
                self._refuse(transform, RuntimeError(_NOT_A_POWER.format(sizes)))
        return proceed(call)

    def _refuse(self, call: ProgramCall, error: Exception) -> None:
        name = name_of(call.func).removeprefix("fft_")
        self._machine.refuse_call(RefusedCall(error, Cause.DTYPE, name, call.args[:1], call.device))


@cache
def _promotes_bfloat16() -> bool:
    """It depends on the version of torch, which treats `meta` here as it treats CUDA."""
    try:
        torch.fft.rfft(torch.empty(2, dtype=torch.bfloat16, device="meta"))
    except RuntimeError:
        return False
    return True
