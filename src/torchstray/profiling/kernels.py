"""Counts the operators that run on a GPU, forward and backward, and the memory that they take."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchstray.compat.autograd import next_node_number, nodes_behind, running_node, running_pass
from torchstray.compat.backing import backing_storages, real_device, storage_dict
from torchstray.compat.kernels import composite_hooks_registered, intercept_composite_ops, parts_of
from torchstray.compat.operators import OperatorMode, takes_functions
from torchstray.compat.storage import disable_torch_function
from torchstray.devices.calls import tensors_in
from torchstray.devices.cuda.allocator import allocator_of
from torchstray.devices.interception import intercept_backward
from torchstray.devices.machine import Machine
from torchstray.profiling.fused import RECIPES, FusedOpCost
from torchstray.profiling.line_costs import LineCosts
from torchstray.profiling.operators import Call, Shape, bytes_in, work_on
from torchstray.profiling.roofline import Roofline
from torchstray.profiling.totals import NOTHING, Totals
from torchstray.state import tags
from torchstray.state.tags import CPU

_PLACE = "_torchstray_place"
"""On a storage that was made in C++ and has no tag. A tag would change what the simulator lets through."""
_FLAT_RATE = "torchstray_flat_rate"
"""In a node's metadata."""


@dataclass
class _FlatRate:
    """What some nodes cost together in each backward pass, whatever the CPU runs for them."""

    tally: Totals
    charged_in: int | None = None


class _ThreadState(threading.local):
    is_watching = False
    is_muted = False
    device: torch.device | None = None
    """Of the running call. None in backward, where an operator is on the device of its operands."""
    latest: torch.device = CPU
    """Of the latest operator, which an operator with no operands follows."""


class _Watch(OperatorMode):
    supports_higher_order_operators = True

    def __init__(self, kernels: "Kernels") -> None:
        super().__init__()
        self._kernels = kernels

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        # The function mode is on in backward, and would take each operator for a call of the program's.
        with disable_torch_function():
            if takes_functions(func):
                return self._kernels.run_opaque(partial(func, *args, **kwargs))
            if not types and (composite := parts_of(func)):
                with self:
                    return composite(*args, **kwargs)
            result = func(*args, **kwargs)
            self._kernels.record(Call(func, args, kwargs, result))
            return result


class Kernels:
    def __init__(self, machine: Machine, line_costs: LineCosts, roofline: Roofline) -> None:
        self.weights: set[Shape] = set()
        """The shapes of the model's parameters. Work on other tensors is taken to grow with the batch."""
        self._machine = machine
        self._line_costs = line_costs
        self._roofline = roofline
        self._allocator = allocator_of(machine)
        self._thread = _ThreadState()

    def install(self) -> None:
        """Until the simulation ends."""
        wholes = {name: partial(self._run_fused, recipe) for name, recipe in RECIPES.items()}
        self._machine.cleanup.enter_context(composite_hooks_registered(wholes))
        self._machine.wrap_calls(self._run_forward)
        intercept_backward(self._machine, self._run_backward)

    def muted(self) -> AbstractContextManager[None]:
        """Count no operator, because the CPU's are not those of CUDA."""
        return self._with_state(is_muted=True)

    @property
    def is_muted(self) -> bool:
        return self._thread.is_muted

    def charge_pass_over(self, tensors: Sequence[Tensor]) -> None:
        """For a kernel that reads or writes each tensor once."""
        self._line_costs.charge(self._roofline.kernel(work_on(tensors, 0, self.weights)))

    def run_opaque(self, call: Callable[[], Any]) -> Any:
        """For an operator like `cond`, whose inside no dispatch mode sees."""
        with self.muted():
            result = call()
        self.charge_pass_over(tensors_in((result,)))
        return result

    def record(self, call: Call) -> None:
        device = self._thread.latest = self._device_of(call)
        place([call.result] if call.name == "lift_fresh" else call.made, device)
        if device.type != "cuda" or self._thread.is_muted or self._charge_flat_rate():
            return
        for tensor in (*call.inputs, *call.made):
            for storage in backing_storages(tensor):
                self._allocator.count(storage, place_of(tensor))
        if call.launches and not _is_transfer(call):
            self._line_costs.charge(self._roofline.kernel(call.work(self.weights)))
        self._line_costs.charge(Totals(syncs=call.waits(_is_on_gpu)))
        for index in call.indices:
            if place_of(index) is CPU and index.dim():
                self._line_costs.charge(self._roofline.copy(bytes_in(index), to_host=False, pageable=True))

    def _device_of(self, call: Call) -> torch.device:
        if call.name == "lift_fresh":
            return CPU  # It is how a Python list or number becomes a tensor.
        places = [place_of(tensor) for tensor in call.inputs]
        if gpu := next((device for device in places if device and device.type == "cuda"), None):
            return gpu
        if not places:
            return self._thread.device or self._thread.latest
        # An optimizer's step counter is on the CPU, and so is some of many a backward pass.
        return CPU if all(places) else self._thread.device or CPU

    def _run_forward(self, machine: Machine, device: torch.device, call: Callable[[], Any]) -> Any:
        with self._watching(device=device):
            return intercept_composite_ops(call)

    def _run_backward(self, args: tuple[Any, ...], backward: Callable[[], Any]) -> Any:
        with self._watching(device=None):
            self._thread.latest = next(map(self._machine.locate, tensors_in(args[0])), CPU)
            return backward()

    def _run_fused(
        self, recipe_for: Callable[..., FusedOpCost], args: tuple[Any, ...], call: Callable[[], Any]
    ) -> Any:
        inputs = tensors_in(args)
        if self._thread.is_muted or any(tensor.is_nested for tensor in inputs):
            return call()
        first_node = next_node_number()
        with self.muted():
            result = call()
        outputs = tensors_in((result,))
        if backing_storages(outputs[0]) == backing_storages(inputs[0]):
            return result  # Dropout is switched off.
        recipe = recipe_for(*args)
        cost = partial(work_on, weights=self.weights, by_cudnn=recipe.by_cudnn)
        forward = self._roofline.kernel(cost([*inputs, *outputs], recipe.flops))
        self._line_costs.charge(forward._replace(ops=recipe.ops, syncs=recipe.syncs))
        if recipe.backward_flops is not None:
            backward = self._roofline.kernel(cost([*inputs, *outputs] * 2, recipe.backward_flops))
            set_flat_rate(list(nodes_behind(outputs, since=first_node)), backward)
        return result

    def _charge_flat_rate(self) -> bool:
        """Whether the running node has one."""
        node: Any = running_node() if self._thread.device is None else None
        rate: _FlatRate | None = None if node is None else node.metadata.get(_FLAT_RATE)
        if rate is not None and rate.charged_in != running_pass():
            rate.charged_in = running_pass()
            self._line_costs.charge(rate.tally)
        return rate is not None

    @contextmanager
    def _watching(self, device: torch.device | None) -> Iterator[None]:
        """A hook or a custom Function makes calls in the middle of a backward pass."""
        if self._thread.is_watching:
            with self._with_state(device=device):
                yield
        else:
            with self._with_state(device=device, is_watching=True), _Watch(self):
                yield

    @contextmanager
    def _with_state(self, **state: object) -> Iterator[None]:
        previous = {name: getattr(self._thread, name) for name in state}
        vars(self._thread).update(state)
        try:
            yield
        finally:
            vars(self._thread).update(previous)


def set_flat_rate(nodes: Sequence[Any], tally: Totals = NOTHING) -> None:
    rate = _FlatRate(tally)
    for node in nodes:
        node.metadata[_FLAT_RATE] = rate


def place(tensors: Sequence[Tensor], device: torch.device) -> None:
    for tensor in tensors:
        for storage in backing_storages(tensor):
            storage_dict(storage)[_PLACE] = device


def place_of(tensor: Tensor) -> torch.device | None:
    for storage in backing_storages(tensor):
        return tags.storage_tag(storage) or vars(storage).get(_PLACE)
    return None if real_device(tensor) == CPU else real_device(tensor)


def _is_on_gpu(tensor: Tensor) -> bool:
    return place_of(tensor) is not CPU


def _is_transfer(call: Call) -> bool:
    """A copy between devices is counted as that. From a number on the CPU, it is a fill."""
    if call.name != "copy_":
        return False
    target, source = map(place_of, call.inputs[:2])
    return None not in (target, source) and target is not source and call.inputs[1].dim() > 0
