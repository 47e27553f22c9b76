"""What an accelerator does with a call whose operands are on different devices."""

from torchstray.devices.mixing.mixed_call import run_mixed_call

__all__ = ["run_mixed_call"]
