"""XLA as a kind of accelerator."""

from torchstray.devices.backend import Backend
from torchstray.devices.xla import moves, package, sequences

XLA = Backend(
    name="xla",
    patches=lambda machine: package.patches(),
    missing_device=lambda device: IndexError(
        f"Device index {device.index} out of range for the simulated XLA"
    ),
    handlers=moves.handlers() | sequences.handlers(),
)
