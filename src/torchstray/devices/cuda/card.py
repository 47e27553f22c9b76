"""The name under which version 0.1.0 pickled a device's properties."""

from torchstray.devices.cards import GpuSpec

Card = GpuSpec
