"""Finds where a TorchScript graph mixes its inputs with a tensor whose device is a constant of the graph.

`torch.jit.trace` records `device=x.device` as the device that `x` had at that time.
"""

import re
from dataclasses import dataclass
from typing import Any

from torchstray.report.finding import Location

_READS_ONLY_METADATA = frozenset({"type_as", "expand_as", "view_as", "reshape_as", "size", "Int", "numel"})
_ACCEPTS_THE_CPU = frozenset({"copy_", "_pack_padded_sequence", "_pad_packed_sequence"})
_INDEXING = frozenset({"index", "index_put", "index_put_"})
_FRAME = re.compile(r'^(.+)\((\d+)\): |File "(.+)", line (\d+)', re.MULTILINE)


@dataclass(frozen=True)
class FrozenDevice:
    operation: str
    """The operator that gets both tensors."""
    made_at: tuple[Location, ...]
    """The stack that made the tensor while it was traced, innermost first. Empty if the graph lacks it."""


def first_frozen_device(graph: Any) -> FrozenDevice | None:
    """`graph` is inlined, and its inputs and weights are on another device than its constants name."""
    moved = {value.unique() for value in graph.inputs()}
    frozen: dict[int, Any] = {}  # By value: the node that named the device.
    for node in graph.nodes():
        operation, inputs = node.kind().partition("::")[2], list(node.inputs())
        outputs = [value.unique() for value in node.outputs()]
        if any(map(_is_fixed_device, inputs)):
            if not _makes_scalar(node):
                frozen |= dict.fromkeys(outputs, node)
            continue
        operands = [value.unique() for value in _operands(operation, inputs)]
        maker = next((frozen[each] for each in operands if each in frozen), None)
        if not moved.isdisjoint(operands):
            if maker is not None and operation not in _ACCEPTS_THE_CPU and not _is_packing(node):
                return FrozenDevice(operation, _stack_of(maker))
            moved.update(outputs)
        if maker is not None and operation not in _ACCEPTS_THE_CPU and not _makes_scalar(node):
            frozen |= dict.fromkeys(outputs, maker)
    return None


def _operands(operation: str, inputs: list[Any]) -> list[Any]:
    """The inputs whose device matters."""
    if operation == "type_as":
        return inputs[1:]
    if operation in _READS_ONLY_METADATA:
        return inputs[:1] if operation.endswith("_as") else []
    return [inputs[0], *inputs[2:]] if operation in _INDEXING else inputs


def _is_fixed_device(value: Any) -> bool:
    return str(value.type()) == "Device" and value.node().kind() == "prim::Constant"


def _is_packing(node: Any) -> bool:
    """A list or a tuple can hold tensors on two devices. What takes it decides."""
    return bool(node.kind().startswith("prim::"))


def _makes_scalar(node: Any) -> bool:
    """A 0-dim tensor may stay on the CPU. A graph from a file has no shapes, and there `to` may make one."""
    kind = next(node.outputs()).type() if node.outputsSize() else None
    if kind is not None and kind.kind() == "TensorType" and kind.dim() is not None:
        return bool(kind.dim() == 0)
    return node.kind() in ("aten::scalar_tensor", "aten::sum", "aten::mean", "aten::max", "aten::select") or (
        node.kind() == "aten::to"
        and node.inputsAt(0).node().kind() in ("prim::Constant", "prim::NumToTensor")
    )


def _stack_of(node: Any) -> tuple[Location, ...]:
    frames = _FRAME.findall(node.sourceRange())
    return tuple(Location(file or other, int(line or other_line)) for file, line, other, other_line in frames)
