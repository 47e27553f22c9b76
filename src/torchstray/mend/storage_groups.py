"""Converting tensors so that those which share memory still do, and expanded ones stay small."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from torchstray.compat.conversion import Convert, base_of, is_wrapper
from torchstray.compat.storage import disable_torch_function, storage_of
from torchstray.state.object_graph import Node

# Slices of one storage that do not overlap share nothing that a program can see. Above this size they move
# one by one, since a checkpoint that is mapped into memory puts a whole model in one storage.
_LARGEST_JOINT_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Geometry:
    """Where a tensor lies in its storage, in elements."""

    shape: Sequence[int]
    strides: Sequence[int]
    start: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Geometry":
        with disable_torch_function():
            return cls(tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    @property
    def end(self) -> int:
        return self.start + 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))

    def within(self, moved: Tensor, origin: int) -> Tensor:
        """The same view of `moved`, whose first element was at `origin`."""
        return moved.as_strided(self.shape, self.strides, int(moved.storage_offset()) + self.start - origin)


@dataclass(frozen=True)
class View:
    """A view through which gradients reach `base`. It is taken anew from the moved base."""

    node: Node
    geometry: Geometry
    base: Node
    base_geometry: Geometry

    def retaken(self) -> Tensor | None:
        """None if the move has changed the base's layout."""
        if Geometry.of(self.base.value).strides != self.base_geometry.strides:
            return None
        with torch.enable_grad():
            return self.geometry.within(self.base.value, self.base_geometry.start)


@dataclass(eq=False)
class StorageGroup:
    """Tensors that move in one step."""

    members: list[Node]
    views: list[View] = field(default_factory=list)

    @property
    def nodes(self) -> list[Node]:
        return [*self.members, *(view.node for view in self.views)]


def memory_key(tensor: Tensor) -> tuple[int, torch.dtype] | None:
    """Equal for plain tensors that lie in one storage, and None for all others."""
    with disable_torch_function():
        if nn.parameter.is_lazy(tensor) or is_wrapper(tensor) or tensor.layout is not torch.strided:
            return None
        if (
            tensor.is_nested
            or tensor.is_quantized
            or tensor.is_conj()
            or tensor.is_neg()
            or not tensor.numel()
        ):
            return None
        storage = None if tensor.device.type in ("xla", "lazy") else storage_of(tensor)
        return None if storage is None else (id(storage), tensor.dtype)


def storage_groups(nodes: Iterable[Node], keeps_graph: bool) -> Iterator[StorageGroup]:
    """`keeps_graph`: gradients must flow from the results back to leaves, which therefore move singly."""
    groups: dict[object, list[Node]] = {}
    for node in nodes:
        groups.setdefault(memory_key(node.value) or node, []).append(node)
    for sharers in groups.values():
        if len(sharers) == 1:
            yield StorageGroup(sharers)
        else:
            yield from _split(sharers, keeps_graph)


def _split(sharers: list[Node], keeps_graph: bool) -> list[StorageGroup]:
    by_id = {id(node.value): node for node in sharers}
    joint, single, views = [], [], []
    for node in sharers:
        tensor = node.value
        base = by_id.get(id(base_of(tensor)))
        if not tensor.requires_grad or (tensor.is_leaf and not keeps_graph):
            joint.append(node)
        elif base is not None and not tensor.is_leaf:
            views.append(View(node, Geometry.of(tensor), base, Geometry.of(base.value)))
        else:
            single.append([node])
    groups = [StorageGroup(members) for members in (*_overlapping(joint), *single)]
    owners = {node: group for group in groups for node in group.members}
    for view in views:
        owners[view.base].views.append(view)
    return groups


def _overlapping(nodes: list[Node]) -> list[list[Node]]:
    placed = sorted(((Geometry.of(node.value), node) for node in nodes), key=lambda pair: pair[0].start)
    if not placed:
        return []
    span = max(geometry.end for geometry, _ in placed) - placed[0][0].start
    if span * nodes[0].value.element_size() <= _LARGEST_JOINT_BYTES:
        return [nodes]
    runs: list[list[Node]] = []
    end = 0
    for geometry, node in placed:
        if geometry.start >= end:
            runs.append([])
        runs[-1].append(node)
        end = max(end, geometry.end)
    return runs


def converted_together(tensors: Sequence[Tensor], convert: Convert) -> list[Tensor]:
    """Convert the memory that they span once, and lay each of them over the result."""
    geometries = [Geometry.of(tensor) for tensor in tensors]
    start, end = min(part.start for part in geometries), max(part.end for part in geometries)
    span = tensors[0].detach().as_strided((end - start,), (1,), start)
    moved = convert(span)
    if moved is span:
        return list(tensors)
    return [geometry.within(moved, start).detach() for geometry in geometries]


def converted_compactly(tensor: Tensor, convert: Convert) -> Tensor:
    """A plain conversion would give every repeat of an expanded tensor memory of its own."""
    if tensor.layout is not torch.strided or tensor.is_contiguous():
        return convert(tensor)
    if memory_key(tensor) is None or (tensor.requires_grad and tensor.is_leaf):
        return convert(tensor)
    geometry, core = Geometry.of(tensor), tensor
    for dim, (size, stride) in enumerate(zip(geometry.shape, geometry.strides, strict=True)):
        if size > 1 and stride == 0:
            core = core.narrow(dim, 0, 1)
    moved = convert(core)
    if moved is core:
        return tensor
    return moved if core is tensor else moved.expand(geometry.shape)
