"""Reading an autograd graph."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torchstray.compat.storage import disable_torch_function


@dataclass(frozen=True)
class Graph:
    nodes: set[Any]
    leaves: list[Tensor]
    """The tensors whose `.grad` a backward pass fills."""

    @classmethod
    def behind(cls, outputs: Iterable[Tensor], most_nodes: float = float("inf")) -> "Graph":
        with disable_torch_function():
            wanted = [output for output in outputs if output.requires_grad and _is_readable(output)]
            leaves = [output for output in wanted if output.is_leaf]
            pending = [output.grad_fn for output in wanted]
        nodes: set[Any] = set()
        while pending and len(nodes) < most_nodes:
            node = pending.pop()
            if node is not None and node not in nodes:
                nodes.add(node)
                if (leaf := getattr(node, "variable", None)) is not None:
                    leaves.append(leaf)
                pending += [parent for parent, _ in node.next_functions]
        return cls(nodes, leaves)

    def reaches(self, tensor: Tensor) -> bool:
        with disable_torch_function():
            is_inside = _is_readable(tensor) and tensor.grad_fn in self.nodes
            return is_inside or any(leaf is tensor for leaf in self.leaves)


def is_result_of_a_move(tensor: Tensor) -> bool:
    with disable_torch_function():
        return (
            _is_readable(tensor) and tensor.grad_fn is not None and tensor.grad_fn.name().startswith("ToCopy")
        )


def _is_readable(tensor: Tensor) -> bool:
    """Whether `grad_fn` can be read, which it cannot for a `split` of what was changed since."""
    try:
        _ = tensor.grad_fn
    except RuntimeError:
        return False
    return True
