"""Counts the operators that run on a GPU, forward and backward."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchstray.compat.autograd import next_node_number, nodes_behind, running_node, running_pass
from torchstray.compat.backing import backing_storages
from torchstray.compat.operators import describe, takes_functions
from torchstray.devices.machine import Machine
from torchstray.devices.operator_hook import OperatorCall, OperatorHook, Proceed
from torchstray.devices.placement import place, place_of, tensors_in
from torchstray.profiling.fused import FUSED_COSTS
from torchstray.profiling.line_costs import LineCosts
from torchstray.profiling.operators import Call, Shape, bytes_in, work_on
from torchstray.profiling.roofline import Roofline
from torchstray.profiling.totals import NOTHING, Totals
from torchstray.state.tags import CPU

_BACKWARD_COST = "torchstray_backward_cost"
"""The key of a `_BackwardCost` in the metadata of an autograd node."""


@dataclass
class _BackwardCost:
    """What some nodes cost together in each backward pass, whatever the CPU runs for them."""

    totals: Totals
    charged_in: int | None = None
    """The latest backward pass in which it was charged."""


class _ThreadState(threading.local):
    is_muted = False


class Kernels(OperatorHook):
    composites = frozenset(FUSED_COSTS)

    def __init__(self, machine: Machine, line_costs: LineCosts, roofline: Roofline) -> None:
        self.weights: set[Shape] = set()
        """The shapes of the model's parameters. Work on other tensors is taken to grow with the batch."""
        self._machine = machine
        self._line_costs = line_costs
        self._roofline = roofline
        self._thread = _ThreadState()

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Count no operator, because the CPU's are not those of CUDA."""
        previous, self._thread.is_muted = self._thread.is_muted, True
        try:
            yield
        finally:
            self._thread.is_muted = previous

    @property
    def is_muted(self) -> bool:
        return self._thread.is_muted

    def is_on_gpu(self, tensor: Tensor) -> bool:
        return self._machine.is_accelerator(place_of(tensor) or CPU)

    def charge_pass_over(self, tensors: Sequence[Tensor]) -> None:
        """For a kernel that reads or writes each tensor once."""
        self._line_costs.charge(self._roofline.kernel(work_on(tensors, 0, self.weights)))

    def run(self, call: OperatorCall, proceed: Proceed) -> Any:
        if takes_functions(call.operator):  # No dispatch mode sees its inside.
            with self.muted():
                result = proceed(call)
            self.charge_pass_over(tensors_in((result,)))
            return result
        result = proceed(call)
        is_counted = self._machine.is_accelerator(call.device) and not self._thread.is_muted
        if is_counted and not (call.in_backward and self._charge_backward_cost()):
            self._record(Call(call.operator, call.args, call.kwargs, result), call.device)
        return result

    def _record(self, call: Call, device: torch.device) -> None:
        place(call.made, device)
        if call.launches and not _is_transfer(call):
            self._line_costs.charge(self._roofline.kernel(call.work(self.weights)))
        self._line_costs.charge(Totals(syncs=call.waits(_may_be_on_gpu)))
        for index in call.indices:
            if place_of(index) is CPU and index.dim():
                self._line_costs.charge(self._roofline.copy(bytes_in(index), to_host=False, pageable=True))

    def run_composite(self, call: OperatorCall, proceed: Proceed) -> Any:
        inputs = call.inputs
        if self._thread.is_muted or any(tensor.is_nested for tensor in inputs):
            return proceed(call)
        first_node = next_node_number()
        with self.muted():
            result = proceed(call)
        outputs = tensors_in((result,))
        if backing_storages(outputs[0]) == backing_storages(inputs[0]):
            return result  # Dropout is switched off.
        fused = FUSED_COSTS[describe(call.operator).name](*call.args)
        work = partial(work_on, weights=self.weights, by_cudnn=fused.by_cudnn)
        forward = self._roofline.kernel(work([*inputs, *outputs], fused.flops))
        self._line_costs.charge(forward._replace(ops=fused.ops, syncs=fused.syncs))
        if fused.backward_flops is not None:
            backward = self._roofline.kernel(work([*inputs, *outputs] * 2, fused.backward_flops))
            set_backward_cost(list(nodes_behind(outputs, since=first_node)), backward)
        return result

    def _charge_backward_cost(self) -> bool:
        """Whether the running node has a cost that stands for its operators. It is charged once a pass."""
        node: Any = running_node()
        cost: _BackwardCost | None = None if node is None else node.metadata.get(_BACKWARD_COST)
        if cost is not None and cost.charged_in != running_pass():
            cost.charged_in = running_pass()
            self._line_costs.charge(cost.totals)
        return cost is not None


def set_backward_cost(nodes: Sequence[Any], totals: Totals = NOTHING) -> None:
    """Charge `totals` for these nodes together, in place of the operators that they run."""
    cost = _BackwardCost(totals)
    for node in nodes:
        node.metadata[_BACKWARD_COST] = cost


def _may_be_on_gpu(tensor: Tensor) -> bool:
    """True also for a tensor whose device is unknown."""
    return place_of(tensor) is not CPU


def _is_transfer(call: Call) -> bool:
    """Whether it copies between devices, which `Traffic` counts. A copy of a 0-dim tensor is a fill."""
    if call.name != "copy_":
        return False
    target, source = map(place_of, call.inputs[:2])
    return None not in (target, source) and target is not source and call.inputs[1].dim() > 0
