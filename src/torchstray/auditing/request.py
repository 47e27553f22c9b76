"""What an audit was asked to do, once the arguments are checked."""

import itertools
import sys
from collections import Counter
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import nn
from torch.optim import Optimizer

from torchstray.analysis.model_index import ModelIndex
from torchstray.compat.modules import uncompiled
from torchstray.device_names import BACKENDS
from torchstray.devices.simulation import active
from torchstray.state.arguments import Inputs, checked_optimizers, describe_type
from torchstray.state.tags import device_of


@dataclass(frozen=True)
class Request:
    model: nn.Module
    inputs: Inputs | None
    optimizers: tuple[Optimizer, ...]
    device: torch.device
    dtype: torch.dtype | None
    caveats: tuple[str, ...] = ()
    is_placed: bool = False
    """Whether the model is on `device` already, so that there is no move to make."""
    trains: bool = True
    """Whether to run a backward pass. A process's first one fixes the devices that autograd serves, and
    if real XLA starts after it, every backward pass on XLA fails."""

    @classmethod
    def checked(
        cls, model: object, inputs: Inputs | None, optimizer: object, device: object, dtype: object
    ) -> Self:
        if not isinstance(model, nn.Module):
            hint = (
                ": call the class to build one"
                if isinstance(model, type) and issubclass(model, nn.Module)
                else ""
            )
            raise TypeError(f"audit() takes a torch.nn.Module, not {describe_type(model)}{hint}")
        optimizers = checked_optimizers(optimizer)
        backend, _, number = str(device).partition(":")
        if backend not in BACKENDS or (number and not number.isdigit()):
            raise ValueError(f"Cannot audit for the device {device!r}. Choose from: {', '.join(BACKENDS)}.")
        if dtype is not None and not (
            isinstance(dtype, torch.dtype) and (dtype.is_floating_point or dtype.is_complex)
        ):
            raise TypeError(f"dtype must be a floating-point torch.dtype, not {dtype!r}")
        inner = uncompiled(model)
        caveats: tuple[str, ...] = (
            () if inner is model else ("The model inside the torch.compile wrapper was audited.",)
        )
        trains = "torch_xla" not in sys.modules or active() is not None
        if inputs and not trains:
            caveats += ("There was no backward pass, which could keep the imported torch_xla from training.",)
        return cls(
            inner, inputs, optimizers, torch.device(f"{backend}:{number or 0}"), dtype, caveats, trains=trains
        )

    def aimed_at(self, index: ModelIndex) -> Self:
        """A model that is mostly on an accelerator is judged where it is."""
        devices = Counter(device_of(reference.value) for reference in index.registered).most_common(1)
        caveats = (*self.caveats, *_quantized(index))
        if devices and (device := devices[0][0]).type not in ("cpu", "meta"):
            return replace(self, device=device, is_placed=True, caveats=caveats)
        return replace(self, caveats=caveats)

    @property
    def destination(self) -> str:
        place = f"{self.device}, where it is" if self.is_placed else f"a move to {self.device}"
        return f"{place} as {self.dtype}" if self.dtype else place

    def obstacle_to_trial(self, index: ModelIndex) -> str | None:
        """Call this with torch functions unobserved, so that tensors show their real device."""
        elsewhere = next((reference for reference in index.tensors if not reference.value.is_cpu), None)
        if self.inputs is None or elsewhere is None:
            return None
        place = f"`{elsewhere.path}` is on {elsewhere.value.device}"
        return f"The inputs were not used: {place}, and a trial run needs the CPU."


def _quantized(index: ModelIndex) -> list[str]:
    packed = (each for each in index.modules if ".ao.nn.quantized." in f"{type(each.value).__module__}.")
    names = [each.path or index.name for each in itertools.islice(packed, 1)]
    return [f"Skipped the weights of quantized layers such as `{name}`: they are packed." for name in names]
