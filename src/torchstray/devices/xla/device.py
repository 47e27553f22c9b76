"""The simulated XLA device."""

from torchstray.devices.backend import Backend
from torchstray.devices.xla import moves, package, sequences

BACKEND = Backend(
    name="xla",
    mixing_rules="torchstray.devices.xla.rules",
    replaces_parameters=True,
    provides_torch_xla=True,
    patches=lambda machine: package.patches(),
    missing_device=lambda device: IndexError(
        f"Device index {device.index} out of range for the simulated XLA"
    ),
    handlers=moves.handlers() | sequences.handlers(),
)
