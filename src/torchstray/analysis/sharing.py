"""Whether two tensors are the same data."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchstray.compat.storage import disable_torch_function, storage_of
from torchstray.state.values import hollow_of


def overlap(first: Tensor, second: Tensor) -> bool:
    """Whether a write to one shows in the other. Separate slices of one flat buffer do not overlap."""
    if first is second:
        return True
    storage = storage_of(first)
    if storage is None or storage is not storage_of(second):
        return False
    with disable_torch_function():
        if first.is_nested or not first.numel() or not second.numel():
            return False
        return _covers_start(first, second) or _covers_start(second, first)


def _covers_start(tensor: Tensor, other: Tensor) -> bool:
    """Whether the first element of `other` is one of the elements of `tensor`."""
    distance = other.storage_offset() * other.element_size() - tensor.storage_offset() * tensor.element_size()
    remainder = distance // tensor.element_size()
    if remainder < 0:
        return False
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True), reverse=True):
        if stride:
            remainder -= min(remainder // stride, size - 1) * stride
    return bool(remainder == 0)


@dataclass(frozen=True)
class View:
    """Where one tensor's elements lie in another, such as a slice or a transpose. It outlasts a move."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    whole_stride: tuple[int, ...]

    @classmethod
    def of(cls, part: Tensor, whole: Tensor) -> "View | None":
        """Where `part` lies in `whole`, which it overlaps."""
        with disable_torch_function():
            if whole.layout != torch.strided or whole.is_nested or part.dtype != whole.dtype:
                return None
            offset = int(part.storage_offset() - whole.storage_offset())
            view = cls(tuple(part.shape), part.stride(), offset, whole.stride())
            return view if view._fits(whole) else None

    def taken_from(self, whole: Tensor) -> Tensor | None:
        with disable_torch_function():
            if not self._fits(whole):
                return None
            return whole.detach().as_strided(self.shape, self.stride, whole.storage_offset() + self.offset)

    def _fits(self, whole: Tensor) -> bool:
        last = self.offset + sum(
            (size - 1) * step for size, step in zip(self.shape, self.stride, strict=True)
        )
        is_same = whole.layout == torch.strided and whole.stride() == self.whole_stride
        return is_same and whole.is_contiguous() and self.offset >= 0 and last < whole.numel()


def are_alike(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors that overlap show the same elements in the same order."""
    with disable_torch_function():
        return first is second or (
            (first.shape, first.stride(), first.storage_offset())
            == (second.shape, second.stride(), second.storage_offset())
        )


def equal_values(first: Tensor, second: Tensor) -> bool | None:
    """Whether two tensors are equal. None if their shapes differ, or their values cannot be read.

    Hollow tensors are equal if one is a copy of the other, and neither was written since.
    """
    with disable_torch_function(), torch.no_grad():
        if (
            first.shape != second.shape
            or not (first.is_cpu and second.is_cpu)
            or first.layout != torch.strided
        ):
            return None
        if any(hollows := (hollow_of(first), hollow_of(second))):
            is_unknown = any(each and each.copies_real_values for each in hollows)
            return hollows[0] == hollows[1] or (None if is_unknown else False)
        # One of them may have been cast since, which alone is no difference.
        coarse, fine = sorted((first, second), key=Tensor.element_size)
        fine = fine.to(coarse.dtype)
        return bool(((coarse == fine) | ((coarse != coarse) & (fine != fine))).all())
