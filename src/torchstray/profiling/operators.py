"""What an operator would do on CUDA: whether it launches a kernel, waits, and how much work it is."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torchstray.compat.backing import backing_storages
from torchstray.compat.kernels import allows_tf32, flops_of
from torchstray.compat.operators import describe
from torchstray.devices.cuda.waits import COMPARISONS, INDEXING, waits_of
from torchstray.devices.placement import tensors_in
from torchstray.profiling.roofline import Precision, Work

Shape = tuple[int, ...]

_ONLY_ALLOCATE = frozenset(
    {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
)
_OVERWRITING = frozenset({"copy_", "fill_", "normal_", "uniform_", "zero_"})
# These touch only a part of their first argument, which may be a large table.
_PARTIAL = INDEXING - {"index_put"} | {
    "embedding",
    "_embedding_bag",
    "_embedding_bag_forward_only",
    "gather",
    "index_add_",
    "index_copy_",
    "index_select",
    "nll_loss_forward",
    "scatter_",
    "scatter_add_",
    "take",
}
# They run a whole layer at inference, and torch has no formula for them.
_WHOLE_LAYERS = ("_transformer_encoder_layer_fwd", "_native_multi_head_attention")
_LAYER_WEIGHTS = ("qkv_weight", "proj_weight", "ffn_weight_1", "ffn_weight_2")
_PRECISIONS = {
    torch.float64: Precision.DOUBLE,
    torch.float16: Precision.HALF,
    torch.bfloat16: Precision.BFLOAT,
}


@dataclass(frozen=True)
class Call:
    """One finished call of an operator. Use it with the function mode off, and do not keep it."""

    overload: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    result: Any

    @cached_property
    def name(self) -> str:
        return describe(self.overload).name.partition(".")[0]

    @cached_property
    def inputs(self) -> list[Tensor]:
        return tensors_in((*self.args, *self.kwargs.values()))

    @cached_property
    def made(self) -> list[Tensor]:
        """The results that are not views of an input."""
        given = {id(storage) for tensor in self.inputs for storage in backing_storages(tensor)}
        results = tensors_in((self.result,))
        return [tensor for tensor in results if not given.issuperset(map(id, backing_storages(tensor)))]

    @cached_property
    def written(self) -> list[Tensor]:
        if torch.Tag.inplace_view in self.overload.tags:
            return []
        names = [formal.name for formal in describe(self.overload).formals if formal.written]
        return tensors_in(map(self._values.get, names)) if names else []

    @property
    def indices(self) -> list[Tensor]:
        return tensors_in(self.args[1]) if self.name in INDEXING else []

    @property
    def launches(self) -> bool:
        if self.name in _ONLY_ALLOCATE:
            return False
        return self.name in COMPARISONS or any(tensor.numel() for tensor in (*self.made, *self.written))

    def waits(self, is_on_device: Callable[[Tensor], bool]) -> int:
        return waits_of(self.name, self.args, self.kwargs, is_on_device)

    def work(self, weights: Collection[Shape]) -> Work:
        touched = [*self.inputs, *self.made, *self.written]
        if self.name in _PARTIAL:
            touched = [*self.inputs[1:], *(self.made or self.inputs[-1:])] * 2
        elif self.name.endswith("_like") or self.name.startswith("new_"):
            touched = self.made
        elif self.name in _OVERWRITING:
            touched = self.inputs
        return work_on(touched, self._flops(), weights, by_cudnn="convolution" in self.name)

    def _flops(self) -> int:
        if self.name in _WHOLE_LAYERS:
            return self._layer_flops()
        is_dense = all(tensor.layout is torch.strided for tensor in self.inputs)
        return flops_of(self.overload, self.args, self.kwargs, self.result) if is_dense else 0

    def _layer_flops(self) -> int:
        values = self._values
        weights = sum(value.numel() for name, value in values.items() if name in _LAYER_WEIGHTS)
        lengths = [len(sequence) for sequence in self.args[0].unbind()]
        return sum(2 * length * weights + 4 * length**2 * values["embed_dim"] for length in lengths)

    @property
    def _values(self) -> dict[str, Any]:
        names = (formal.name for formal in describe(self.overload).formals)
        return dict(zip(names, self.args, strict=False)) | dict(self.kwargs)


def work_on(
    touched: Sequence[Tensor], flops: int, weights: Collection[Shape], *, by_cudnn: bool = False
) -> Work:
    """The work of a kernel that reads or writes each of `touched` once."""
    sizes = [(bytes_in(tensor), shape_of(tensor) not in weights) for tensor in touched]
    dtype = next((tensor.dtype for tensor in reversed(touched) if tensor.is_floating_point()), torch.float32)
    single = Precision.TF32 if allows_tf32(convolution=by_cudnn) else Precision.SINGLE
    return Work(
        flops,
        _PRECISIONS.get(dtype, single),
        sum(size for size, _ in sizes),
        sum(size for size, grows in sizes if grows),
    )


def bytes_in(tensor: Tensor) -> int:
    """An expanded or a sparse tensor has fewer than its shape says."""
    stored = sum(storage.nbytes() for storage in backing_storages(tensor))
    return min(tensor.numel() * tensor.element_size(), stored)


def shape_of(tensor: Tensor) -> Shape:
    """The same for a weight, its transpose and its gradient."""
    return () if tensor.is_nested else tuple(sorted(tensor.shape))
