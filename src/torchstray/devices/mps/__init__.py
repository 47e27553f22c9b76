"""The simulated Apple GPU. Its rules come from what every build of torch says about MPS: see docs/mps.md."""

from collections.abc import Iterator

from torch import Tensor

from torchstray.compat.patching import Patch
from torchstray.devices.backend import Backend
from torchstray.devices.machine import Machine
from torchstray.devices.mixing.storage import checked_set
from torchstray.devices.mps import autocast, runtime, streams
from torchstray.devices.mps.dtypes import CONVERSIONS, Float64Hook, checked_conversion, checked_type
from torchstray.devices.mps.kernels import MissingKernels
from torchstray.devices.mps.pooling import PoolingHook
from torchstray.devices.operator_hook import OperatorHook
from torchstray.devices.refusals.hook import RefusalHook


def _patches(machine: Machine) -> Iterator[Patch]:
    yield from runtime.patches(machine)
    yield from streams.patches()
    yield autocast.patch()
    yield checked_set()


def _hooks(machine: Machine) -> Iterator[OperatorHook]:
    yield Float64Hook(machine)
    yield PoolingHook(machine)
    yield RefusalHook(machine, MissingKernels())


BACKEND = Backend(
    name="mps",
    mixing_rules="torchstray.devices.mps.mixing",
    patches=_patches,
    handlers={**dict.fromkeys(CONVERSIONS, checked_conversion), Tensor.type: checked_type},
    hooks=_hooks,
    missing_device=lambda device: RuntimeError(f"There is no {device}: a Mac has one GPU, which is mps:0."),
    has_generators=True,
)
