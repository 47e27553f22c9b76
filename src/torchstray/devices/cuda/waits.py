"""Which operators make the host wait for the GPU."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchstray.devices.placement import tensors_in

COMPARISONS = frozenset({"equal", "allclose"})
# The host needs a value from the device, most often to learn the size of the result.
_WAITING = COMPARISONS | {
    "_local_scalar_dense",
    "_linalg_check_errors",
    "_unique",
    "_unique2",
    "bincount",
    "masked_select",
    "nonzero",
    "unique_consecutive",
    "unique_dim",
}
INDEXING = frozenset({"index", "index_put", "index_put_", "_index_put_impl_"})


def waits_of(
    name: str, args: Sequence[Any], kwargs: Mapping[str, Any], is_on_device: Callable[[Tensor], bool]
) -> int:
    """How often a call of the aten operator `name` waits."""
    if name == "repeat_interleave":
        return int(kwargs.get("output_size") is None)
    indices = tensors_in(args[1]) if name in INDEXING else []
    masks = [index for index in indices if index.dtype in (torch.bool, torch.uint8)]
    if masks and name != "index" and len(indices) == 1:
        value, *accumulate = args[2:4]
        if value.numel() == 1 and not is_on_device(value) and not any(accumulate):
            return 0  # `x[mask] = 0` becomes `masked_fill_`.
    return sum(map(is_on_device, masks)) + (name in _WAITING)
