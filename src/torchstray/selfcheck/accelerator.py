"""Finds the machine's real accelerator, and describes it well enough to simulate one like it."""

import os
from dataclasses import dataclass, field, fields, replace
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from torchstray.device_names import BACKENDS, DEVICES_WITH_CARDS
from torchstray.devices.cards import GpuSpec, card_for
from torchstray.devices.simulation import Simulation


@dataclass(frozen=True)
class Accelerator:
    kind: str
    name: str
    count: int = 1
    """How many of its devices the probes use."""
    properties: dict[str, int] = field(default_factory=dict)
    """Of a CUDA card, under torch's names."""

    def simulation(self) -> Simulation:
        changes: dict[str, Any] = {"name": self.name, **self.properties}
        card = replace(card_for(), **changes) if self.kind in DEVICES_WITH_CARDS else None
        return Simulation(self.kind, gpus=self.count, card=card)


def start(kind: str | None) -> Accelerator | None:
    """Start the real accelerator of this kind, or the first that there is."""
    found = (_FINDERS[each]() for each in ([kind] if kind else BACKENDS))
    return next(filter(None, found), None)


def _cuda() -> Accelerator | None:
    if not torch.cuda.is_available():
        return None
    card = torch.cuda.get_device_properties(0)
    # Where the card is in the machine is of no use to anyone else.
    names = (each.name for each in fields(GpuSpec) if not each.name.startswith("pci_"))
    properties = {name: value for name in names if isinstance(value := getattr(card, name, None), int)}
    return Accelerator("cuda", card.name, min(torch.cuda.device_count(), 2), properties)


def _mps() -> Accelerator | None:
    return Accelerator("mps", "Apple GPU") if torch.backends.mps.is_available() else None


def _xla() -> Accelerator | None:
    """Unless it is told its runtime, torch-xla looks for one over the network. So it must have been told."""
    runtime = os.environ.get("PJRT_DEVICE")
    if not runtime or find_spec("torch_xla") is None:
        return None
    if runtime != "TPU":
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    return Accelerator("xla", f"torch-xla {import_module('torch_xla').__version__}, {runtime} runtime")


_FINDERS = {"cuda": _cuda, "mps": _mps, "xla": _xla}
