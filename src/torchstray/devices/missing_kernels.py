"""Tells a kernel that only a real accelerator has from a fault in the program."""

import re
from typing import Any

from torchstray.devices.errors import NotSimulatedError
from torchstray.devices.machine import Machine
from torchstray.devices.placement import tensors_in
from torchstray.state import tags

# `_copy_from` is how real XLA refuses some mixes.
_NO_CPU_KERNEL = re.compile(
    r"Could not run '(?!aten::_copy_from)([^']+)' with arguments from the '\w*CPU' backend"
)
_NO_SUCH_DTYPE = re.compile(r"not implemented for '(Half|BFloat16|ComplexHalf|Float8\w+)'")
_DTYPE_NOTE = "torchstray computes with the CPU's kernels. The real device may have one for this dtype."
_WAY_AROUND = (
    "To go on, call a plain PyTorch equivalent in its place, "
    'or give it a CPU kernel with `torch.library.register_kernel(name, "cpu", function)`.'
)


def lacks_cpu_kernel(error: Exception) -> bool:
    """Whether the CPU has no kernel for an operator, or none for a dtype that accelerators often have."""
    return bool(_NO_CPU_KERNEL.search(str(error)) or _NO_SUCH_DTYPE.search(str(error)))


def explain_missing_kernel(machine: Machine, error: Exception, args: tuple[Any, ...]) -> None:
    """Raise NotSimulatedError, or add a note, if a call on the device failed for want of a CPU kernel."""
    if not isinstance(error, RuntimeError) or isinstance(error, NotSimulatedError):
        return
    text = str(error)
    operator, dtype = _NO_CPU_KERNEL.match(text), _NO_SUCH_DTYPE.search(text)
    if not (operator or dtype):
        return
    if not any(machine.is_accelerator(tags.device_of(tensor)) for tensor in tensors_in(args)):
        return
    if operator:
        raise NotSimulatedError.for_lack_of(f"{operator[1]}, which has no CPU kernel", _WAY_AROUND) from None
    if _DTYPE_NOTE not in getattr(error, "__notes__", ()):
        error.add_note(_DTYPE_NOTE)
