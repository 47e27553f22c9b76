"""Counts the copies between devices, and the waits that no operator shows."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchstray.compat.backing import backing_storages
from torchstray.compat.kernels import PRINT_TENSOR
from torchstray.compat.patching import Patch, patched
from torchstray.compat.storage import disable_torch_function
from torchstray.devices.backend import Function
from torchstray.devices.cuda.streams import Event, Stream
from torchstray.devices.events import Observer, Operand, Transfer
from torchstray.devices.handlers.moves import CONVERSIONS
from torchstray.devices.interception import intercept
from torchstray.devices.machine import Machine
from torchstray.devices.placement import place, tensors_in
from torchstray.devices.replacing import around, around_internal
from torchstray.profiling.kernels import Kernels, set_backward_cost
from torchstray.profiling.line_costs import LineCosts
from torchstray.profiling.operators import bytes_in
from torchstray.profiling.repeats import Repeats
from torchstray.profiling.roofline import Roofline
from torchstray.profiling.totals import Totals
from torchstray.state import tags
from torchstray.state.tags import CPU

_WAIT = Totals(syncs=1)


class Traffic(Observer):
    def __init__(self, line_costs: LineCosts, roofline: Roofline, kernels: Kernels, repeats: Repeats) -> None:
        self._line_costs = line_costs
        self._roofline = roofline
        self._kernels = kernels
        self._repeats = repeats

    def install(self, machine: Machine) -> None:
        """Until the simulation ends."""
        intercept(machine, CONVERSIONS, self._convert)
        intercept(machine, [Tensor.tolist], self._to_list)
        machine.cleanup.enter_context(patched(self._patches()))

    def on_transfer(self, transfer: Transfer) -> None:
        source, result = transfer.source, transfer.result
        # A copy into a slice is reported with the whole of its target.
        size = min(bytes_in(result.tensor), source.tensor.numel() * result.tensor.element_size())
        if not size:
            return
        totals = self._roofline.copy(
            size, to_host=result.device is CPU, pageable=any(map(_is_pageable, (source, result)))
        )
        self._line_costs.charge(totals)
        if source.device is CPU:
            self._repeats.on_upload(source.tensor, totals)
        if source.tensor.requires_grad and torch.is_grad_enabled() and (node := result.tensor.grad_fn):
            self._follow_gradient(node, size, source.device, result.device)

    def _follow_gradient(self, node: Any, size: int, origin: torch.device, device: torch.device) -> None:
        """Charge the copy of the gradient back to `origin`, when backward makes it."""
        totals = self._roofline.copy(size, to_host=origin is CPU, pageable=CPU in (origin, device))
        is_move = node.name().startswith("ToCopy")

        def go_back(gradients: Sequence[Tensor | None], _: object) -> None:
            self._line_costs.charge(totals)
            if is_move:
                place(tensors_in(gradients), origin)

        node.register_hook(go_back)
        if is_move:
            set_backward_cost([node])

    def _convert(self, args: tuple[Any, ...], call: Callable[[], Any]) -> Any:
        """A conversion that copies within one GPU is a kernel. `on_transfer` counts those between devices."""
        with self._kernels.muted():
            result = call()
        source = next(iter(args), None)
        if not (isinstance(source, Tensor) and isinstance(result, Tensor)):
            return result
        if backing_storages(result) == backing_storages(source):
            return result
        device = tags.device_of(result)
        if (
            self._kernels.is_on_gpu(result)
            and device == tags.device_of(source)
            and not self._kernels.is_muted
        ):
            with disable_torch_function():
                self._kernels.charge_pass_over([source, result])
        return result

    def _to_list(self, args: tuple[Any, ...], call: Callable[[], Any]) -> Any:
        return self._read(args[0], call)

    def _print(self, machine: Machine, original: Function, tensor: Tensor, /, **options: Any) -> Any:
        return self._read(tensor, partial(original, tensor, **options))

    def _read(self, tensor: Tensor, call: Callable[[], Any]) -> Any:
        """One wait, however many small calls torch makes to format the values."""
        with self._line_costs.withheld(), self._kernels.muted():
            result = call()
        if self._kernels.is_on_gpu(tensor):
            self._line_costs.charge(_WAIT)
        return result

    def _synchronize(self, machine: Machine, original: Function, /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        self._line_costs.charge(_WAIT)

    def _patches(self) -> Iterator[Patch]:
        yield around_internal(PRINT_TENSOR, self._print)
        for owner in (torch.cuda, torch.accelerator, Stream, Event):
            yield around(owner, "synchronize", self._synchronize, "A wait that is no operator.")


def _is_pageable(end: Operand) -> bool:
    return end.device is CPU and not tags.is_pinned(end.tensor)
