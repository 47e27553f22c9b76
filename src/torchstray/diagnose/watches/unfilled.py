"""Memory that `to_empty` gave a model, and that nothing filled before the model was called.

Such memory may hold anything, so a mark is written into its first bytes. Version counters cannot serve:
a write through `.data` does not advance them. A hollow tensor needs no mark, since it records its writes.
"""

import torch
from torch import Tensor, nn

from torchstray.analysis.model_index import ModelIndex
from torchstray.analysis.stack import user_location
from torchstray.compat.storage import storage_of
from torchstray.diagnose.dispatch import FirstCall, Watch
from torchstray.diagnose.findings import FindingSet, format_location
from torchstray.diagnose.meta import leftover
from torchstray.diagnose.watches.live_objects import WeakRegistry
from torchstray.state.values import hollow_of

# Tiny, finite and positive in every floating type, so the program runs on as it might with real garbage.
_MARK = (0x5B, 0x03, 0xA7, 0x02)


class UnfilledWatch(Watch):
    def __init__(self, finding_set: FindingSet) -> None:
        self._finding_set = finding_set
        self._emptied: WeakRegistry[nn.Module] = WeakRegistry()
        self._first_call = FirstCall(self._inspect)

    def close(self) -> None:
        self._first_call.close()

    def after_to_empty(self, model: nn.Module, recurse: bool) -> None:
        for reference in ModelIndex(model).registered:
            if (recurse or reference.owner is model) and (start := _first_bytes(reference.value)) is not None:
                start.copy_(torch.tensor(_MARK, dtype=torch.uint8))
        self._emptied.add(model, user_location())
        self._first_call.expect(model)

    def _inspect(self, model: nn.Module) -> None:
        index = ModelIndex(model)
        place = format_location(self._emptied.site_of(model))
        message_tail = f"was never filled after `to_empty` at {place}, and holds garbage"
        self._finding_set.extend(
            leftover(index, reference, message_tail, used_at=user_location())
            for reference in index.registered
            if _is_unfilled(reference.value)
        )


def _is_unfilled(tensor: Tensor) -> bool:
    if hollow := hollow_of(tensor):
        return not hollow.is_filled
    return (start := _first_bytes(tensor)) is not None and tuple(start.tolist()) == _MARK


def _first_bytes(tensor: Tensor) -> Tensor | None:
    """The first bytes of an ordinary tensor, if it has enough and every pattern is a value of its type."""
    storage = storage_of(tensor) if type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu else None
    if storage is None or storage.nbytes() < len(_MARK) or tensor.dtype == torch.bool or hollow_of(tensor):
        return None
    return torch.empty(0, dtype=torch.uint8).set_(storage, 0, (len(_MARK),), (1,))
