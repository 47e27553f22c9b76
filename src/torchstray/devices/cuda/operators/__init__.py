"""Where CUDA's operators differ from the CPU's: what it refuses on one device, and what it alone runs."""

from collections.abc import Iterator
from functools import cache
from importlib.resources import files

from torchstray.devices.cuda.operators.attention import AttentionHook
from torchstray.devices.cuda.operators.deterministic import DeterministicForms
from torchstray.devices.cuda.operators.fft import FftHook
from torchstray.devices.cuda.operators.host_only import handlers
from torchstray.devices.cuda.operators.kernels import CudaOnlyKernels
from torchstray.devices.cuda.operators.recurrence import RecurrenceHook
from torchstray.devices.machine import Machine
from torchstray.devices.operator_hook import OperatorHook
from torchstray.devices.refusals.hook import RefusalHook
from torchstray.devices.refusals.table import OperatorTable

__all__ = ["handlers", "hooks"]


def hooks(machine: Machine) -> Iterator[OperatorHook]:
    yield DeterministicForms()
    yield AttentionHook(machine)
    yield RecurrenceHook(machine)
    yield FftHook(machine)
    yield CudaOnlyKernels(machine)
    yield RefusalHook(machine, _recorded_table(f"{machine.card.major}.{machine.card.minor}"))


@cache
def _recorded_table(capability: str) -> OperatorTable:
    """`make record-refusals` writes it."""
    return OperatorTable.from_json(
        files(__package__).joinpath("recorded.json").read_text("utf-8"), capability
    )
