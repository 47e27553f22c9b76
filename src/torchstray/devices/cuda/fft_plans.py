"""`torch.backends.cuda.cufft_plan_cache`. It keeps its limit, and stays empty."""

from collections.abc import Iterator

import torch

from torchstray.compat.patching import Patch
from torchstray.devices.backend import Function
from torchstray.devices.machine import Machine
from torchstray.devices.replacing import replace_functions, returns, simulated_function

_REASON = "The real cache is cuFFT's."
_USUAL_LIMIT = 4096


class _Limits(dict[int, int]):
    """By the index of a GPU. It is a part of the machine."""


def patches() -> Iterator[Patch]:
    cache = torch.backends.cuda.cuFFTPlanCache
    yield from replace_functions((cache,), {"clear": returns(None)}, _REASON, backend="cuda")
    changes: tuple[tuple[object, str, Function], ...] = (
        (vars(cache)["size"], "getter", returns(0)),
        (vars(cache)["max_size"], "getter", _limit),
        (vars(cache)["max_size"], "setter", _set_limit),
    )
    for attribute, name, function in changes:
        simulated = simulated_function(getattr(attribute, name), function, backend="cuda")
        yield Patch(attribute, name, simulated, _REASON)


def _limit(machine: Machine, original: Function, index: int) -> int:
    return machine.part(_Limits).get(index, _USUAL_LIMIT)


def _set_limit(machine: Machine, original: Function, index: int, limit: int) -> None:
    if limit < 0:
        raise RuntimeError(f"cuFFT plan cache size must be non-negative, but got {limit}")
    machine.part(_Limits)[index] = limit
