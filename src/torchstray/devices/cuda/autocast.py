"""Where CUDA's autocast differs from the lists that all backends start from."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torchstray.compat.autocast import Cast
from torchstray.compat.operators import RECURRENT_OVERLOADS
from torchstray.compat.patching import Patch
from torchstray.devices.autocast import autocast_patch, listed_casts, to_float32, to_lower
from torchstray.devices.cuda.library_autocast import LibraryAutocast
from torchstray.devices.events import Cause, RefusedCall
from torchstray.devices.machine import Machine
from torchstray.devices.placement import place_of


def patches() -> Iterator[Patch]:
    yield autocast_patch("cuda", _casts, LibraryAutocast())


def _casts(machine: Machine) -> dict[str, Cast]:
    return {
        **listed_casts(machine),
        # cuDNN casts inside its recurrent kernel, which a CPU never reaches.
        **dict.fromkeys(RECURRENT_OVERLOADS, partial(to_lower, machine)),
        **dict.fromkeys(("norm.Scalar", "norm.ScalarOpt_dim"), to_float32),
        "binary_cross_entropy": partial(_refuse_cross_entropy, machine),
    }


def _refuse_cross_entropy(machine: Machine, args: tuple[Any, ...]) -> tuple[Any, ...]:
    error = RuntimeError(
        "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast.\n"
        "Use binary_cross_entropy_with_logits or BCEWithLogitsLoss, without the sigmoid before it."
    )
    device = place_of(args[0]) or machine.current
    machine.refuse_call(
        RefusedCall(error, Cause.UNSAFE_TO_AUTOCAST, "binary_cross_entropy", args[:2], device)
    )
    return to_float32(args)
