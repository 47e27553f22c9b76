"""The result of each collective if all ranks held what this one holds. No hollow page is touched."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchstray.compat import c10d
from torchstray.compat.backing import dense_storage
from torchstray.compat.hooks import around
from torchstray.compat.operators import OperatorMode, describe, dispatch_mode_entered
from torchstray.compat.patching import Patch
from torchstray.devices.operator_hook import OperatorCall, OperatorHook, Proceed, Stage
from torchstray.devices.placement import tensors_in
from torchstray.state.values import STAND_IN, set_values, values_in

_aten = torch.ops.aten
_MOST_REAL_BYTES = 256 * 2**20
_is_sum = ContextVar("is_sum", default=True)
"""Of the running collective. Any other reduction of equal values, such as a mean, leaves them as they are."""


@contextmanager
def _reducing(*args: Any, **kwargs: Any) -> Iterator[None]:
    """Given the arguments of a process group's method, or of a functional collective."""
    is_sum = True
    for each in (getattr(value, "reduceOp", value) for value in (*args, *kwargs.values())):
        if isinstance(each, dist.ReduceOp | dist.ReduceOp.RedOpType):
            is_sum = each == dist.ReduceOp.SUM
        elif isinstance(each, str) and each in ("avg", "min", "max", "product"):
            is_sum = False
    token = _is_sum.set(is_sum)
    try:
        yield
    finally:
        _is_sum.reset(token)


def patches() -> Iterator[Patch]:
    for name in c10d.COLLECTIVES:
        if "reduce" in name and hasattr(dist.ProcessGroup, name):
            yield around(dist.ProcessGroup, name, _reducing, "Torch 2.9 hides the reduction from a mode.")


class CollectiveHook(OperatorHook):
    stage = Stage.REPLACE
    is_always_on = True

    def run(self, call: OperatorCall, proceed: Proceed) -> Any:
        namespace = getattr(call.operator, "namespace", None)
        if namespace == "c10d" and (rule := _RULES.get(describe(call.operator).name.partition(".")[0])):
            collective = _Collective(call, proceed)
            rule(collective, *call.args[:2])
            return c10d.results_of(call.operator, call.args[0])
        if namespace in c10d.FUNCTIONAL_NAMESPACES and (composite := describe(call.operator).composite):
            with _reducing(*call.args), dispatch_mode_entered(_Parts(self, call, proceed)):
                return composite(*call.args, **call.kwargs)
        return proceed(call)


class _Parts(OperatorMode):
    """A functional collective makes its result, and calls a plain one."""

    def __init__(self, hook: CollectiveHook, whole: OperatorCall, proceed: Proceed) -> None:
        super().__init__()
        self._hook, self._whole, self._proceed = hook, whole, proceed

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        return self._hook.run(_part_of(self._whole, func, args, kwargs or {}), self._proceed)


def _part_of(
    whole: OperatorCall, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> OperatorCall:
    inputs = tensors_in((*args, *kwargs.values()))
    return replace(whole, operator=operator, args=args, kwargs=kwargs, inputs=inputs)


class _Collective:
    """A rule gets the first two arguments of its operator: as a rule, the outputs and the inputs."""

    def __init__(self, call: OperatorCall, proceed: Proceed) -> None:
        self._call, self._proceed = call, proceed
        group = c10d.group_of(call.operator, call.args)
        self._size, self._rank = group.size(), group.rank()

    def keep(self, *_: object) -> None:
        pass

    def broadcast(self, tensors: list[Tensor], _: object) -> None:
        if self._call.args[2] != self._rank:
            self.receive(tensors)

    def receive(self, tensors: list[Tensor], _: object = None) -> None:
        for tensor in tensors:
            _mark_as_stand_in(tensor)

    def reduce(self, tensors: list[Tensor], _: object = None) -> None:
        for tensor in tensors:
            if _is_sum.get() and tensor.dtype is not torch.bool:
                self._run(_aten.mul_.Scalar, tensor, self._size)
            _mark_as_stand_in(tensor)

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor]) -> None:
        for parts, source in zip(outputs, inputs, strict=False):  # Only the root of `gather` has outputs.
            for part in parts:
                self._fill(part, source)

    def gather_into_one(self, outputs: Any, inputs: Any) -> None:
        for output, source in zip(tensors_in((outputs,)), tensors_in((inputs,)), strict=True):
            if output.numel() != source.numel() * self._size:
                raise ValueError("output tensor size must be equal to world_size times input tensor size")
            self._fill(output, source)

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]]) -> None:
        for output, parts in zip(outputs, inputs, strict=False):
            self._fill(output, parts[self._rank])

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]]) -> None:
        self.scatter(outputs, inputs)
        self.reduce(outputs)

    def reduce_scatter_from_one(self, outputs: Any, inputs: Any) -> None:
        for output, source in zip(tensors_in((outputs,)), tensors_in((inputs,)), strict=True):
            if source.numel() != output.numel() * self._size:
                raise ValueError("input tensor must be the same size as output size times world size")
            self._fill(output, source.view(self._size, output.numel())[self._rank])
            self.reduce([output])

    def exchange(self, outputs: list[Tensor], inputs: list[Tensor]) -> None:
        for output in outputs:
            self._fill(output, inputs[self._rank])

    def exchange_in_one(self, output: Tensor, source: Tensor) -> None:
        sizes = self._call.args[4] or [len(source) // self._size] * self._size
        self._fill(output, source.split(list(sizes))[self._rank])

    def _fill(self, output: Tensor, source: Tensor) -> None:
        """With `source`, as many times as it fits. A part of another size keeps what it holds."""
        storage, original = dense_storage(output), dense_storage(source)
        if storage is None or original is None or not source.numel() or output.numel() % source.numel():
            return _mark_as_stand_in(output)
        if output.shape != source.shape and output.is_contiguous():
            output = output.view(-1, *source.shape)
        if (
            output.dtype is torch.uint8
            and values_in(original) is None
            and storage.nbytes() <= _MOST_REAL_BYTES
        ):
            # These are the bytes of a pickled object, which must arrive whole.
            output.copy_(source)
            return set_values(storage, None)
        self._run(_aten.copy_.default, output, source)
        return _mark_as_stand_in(output)

    def _run(self, operator: Any, *args: Any) -> None:
        self._proceed(_part_of(self._call, operator, args, {}))


def _mark_as_stand_in(tensor: Tensor) -> None:
    """The other ranks would not really hold the same."""
    if (storage := dense_storage(tensor)) is not None and values_in(storage) is None:
        set_values(storage, STAND_IN)


_RULES: dict[str, Callable[..., None]] = {
    name: rule
    for rule, names in (
        (_Collective.keep, "send barrier monitored_barrier_"),
        (_Collective.broadcast, "broadcast_"),
        (_Collective.receive, "recv_ recv_any_source_"),
        (_Collective.reduce, "allreduce_ allreduce_coalesced_ reduce_"),
        (_Collective.gather, "allgather_ allgather_coalesced_ gather_"),
        (_Collective.gather_into_one, "_allgather_base_ allgather_into_tensor_coalesced_"),
        (_Collective.scatter, "scatter_"),
        (_Collective.reduce_scatter, "reduce_scatter_"),
        (_Collective.reduce_scatter_from_one, "_reduce_scatter_base_ reduce_scatter_tensor_coalesced_"),
        (_Collective.exchange, "alltoall_"),
        (_Collective.exchange_in_one, "alltoall_base_"),
    )
    for name in names.split()
}
