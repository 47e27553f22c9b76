"""Packing a padded sequence: XLA fetches the lengths from its device, where CUDA refuses them."""

from typing import Any

from torchstray.compat.operators import pack_padded_sequence
from torchstray.devices.backend import Function, Handler
from torchstray.devices.calls import run_with
from torchstray.devices.machine import Machine
from torchstray.state import tags


def handlers() -> dict[Function, Handler]:
    return {pack_padded_sequence: _pack}


def _pack(machine: Machine, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    data, batch_sizes = run_with(machine, args[:1], func, args, kwargs)
    tags.tag(batch_sizes, tags.CPU)
    return data, batch_sizes
