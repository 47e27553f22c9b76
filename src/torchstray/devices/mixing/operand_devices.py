"""Where each tensor is while one mixed call runs."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchstray.compat.backing import backing_storages
from torchstray.compat.operators import SchemaArgument
from torchstray.devices.events import Operand
from torchstray.devices.mixing.calls import Argument, Call


@dataclass(frozen=True)
class _Entry:
    holder: object
    """Kept so that its `id` is not reused."""
    device: torch.device
    origins: frozenset[int]


class OperandDevices:
    """Knows the caller's operands, and what was computed from them.

    To C++ everything is on the CPU, so a tensor that a factory makes inside the call could be meant for any
    device. It has no entry, and agrees with everything, until it is combined with a tensor that has one.
    """

    def __init__(self, operands: Sequence[Operand]) -> None:
        self._entries: dict[int, _Entry] = {}
        for index, operand in enumerate(operands):
            self._enter(operand.tensor, operand.device, frozenset({index}))

    def bind(
        self, name: str, formals: Sequence[SchemaArgument], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Call:
        values = {formal.name: value for formal, value in zip(formals, args, strict=False)} | dict(kwargs)
        arguments = (
            Argument(formal, position, tensor, entry.device, entry.origins)
            for formal in formals
            for position, tensor in numbered_tensors(values.get(formal.name))
            if (entry := self._entries.get(id(_holder(tensor))))
        )
        return Call(name, tuple(arguments), values)

    def device_of(self, tensor: Tensor) -> torch.device | None:
        entry = self._entries.get(id(_holder(tensor)))
        return entry.device if entry else None

    def record(self, results: Any, device: torch.device, arguments: Iterable[Argument]) -> None:
        """Enter the new tensors among `results`, which were computed from `arguments`."""
        sources = [argument for argument in arguments if argument.device == device]
        # A scalar goes wherever the tensor beside it goes, so it is never the reason for a result's device.
        decisive = [argument for argument in sources if not argument.is_cpu_scalar] or sources
        origins = frozenset[int]().union(*(argument.origins for argument in decisive))
        for _, tensor in numbered_tensors(results):
            self._enter(tensor, device, origins)

    def _enter(self, tensor: Tensor, device: torch.device, origins: frozenset[int]) -> None:
        holder = _holder(tensor)
        self._entries.setdefault(id(holder), _Entry(holder, device, origins))


def numbered_tensors(value: Any) -> Iterator[tuple[int | None, Tensor]]:
    """A tensor, or the tensors in a list, each with its position there."""
    if isinstance(value, Tensor):
        yield None, value
    elif isinstance(value, list | tuple):
        yield from ((position, item) for position, item in enumerate(value) if isinstance(item, Tensor))


def _holder(tensor: Tensor) -> object:
    return next(iter(backing_storages(tensor)), tensor)
