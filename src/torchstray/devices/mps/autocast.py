"""MPS's autocast: those of the usual casts that the dispatcher has a rule for, and two of its own."""

from torchstray.compat.autocast import Cast, has_mps_rule
from torchstray.compat.patching import Patch
from torchstray.devices.autocast import autocast_patch, listed_casts, to_float32
from torchstray.devices.machine import Machine


def patch() -> Patch:
    return autocast_patch("mps", _casts)


def _casts(machine: Machine) -> dict[str, Cast]:
    casts = listed_casts(machine) | dict.fromkeys(("batch_norm", "conv_transpose3d.input"), to_float32)
    return {operator: cast for operator, cast in casts.items() if has_mps_rule(operator)}
