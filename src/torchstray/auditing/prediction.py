"""What a move would carry and what it would split, found without copying any data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchstray.analysis.model_index import ModelIndex
from torchstray.auditing.request import Request
from torchstray.compat.hooks import overrides_move
from torchstray.compat.parameters import can_take_data
from torchstray.compat.patching import Patch, patched
from torchstray.devices.backend import backend_named
from torchstray.diagnose.findings import first_line
from torchstray.diagnose.splits import SharedPair, shared_pairs
from torchstray.state.reference import Reference, ReferenceKind
from torchstray.state.snapshot import references_preserved
from torchstray.state.tags import device_of


@dataclass(frozen=True)
class Prediction:
    carries: Callable[[Reference], bool]
    splits: Sequence[SharedPair] = ()
    replaces_parameters: bool = False
    caveats: Sequence[str] = ()


def predict(request: Request, index: ModelIndex) -> Prediction:
    if request.is_placed:
        return Prediction(lambda reference: device_of(reference.value) == request.device)
    if not any(overrides_move(reference.value) for reference in index.modules):
        return _by_the_rules(request, index)
    try:
        return _by_pretended_move(request, index)
    except Exception as error:
        caveat = (
            "The model's own code for moving failed when it was tried, so it was judged as if it had none. "
            f"{type(error).__name__}: {first_line(error)}"
        )
        return replace(_by_the_rules(request, index), caveats=[caveat])


def _by_the_rules(request: Request, index: ModelIndex) -> Prediction:
    """What `nn.Module` does: CUDA keeps each Parameter object, XLA does not, and buffers are rebound."""
    replaces = backend_named(request.device.type).replaces_parameters
    kept = (
        ()
        if replaces
        else {id(each.value) for each in index.registered if each.slot is ReferenceKind.PARAMETER}
    )

    def survives(pair: SharedPair) -> bool:
        first, second = index.by_path[pair.first].value, index.by_path[pair.second].value
        return first is second and id(first) in kept

    splits = [pair for pair in shared_pairs(index) if not survives(pair)]
    return Prediction(lambda reference: reference.registered or id(reference.value) in kept, splits, replaces)


def _by_pretended_move(request: Request, index: ModelIndex) -> Prediction:
    mode = _PretendedMove(request.device)
    swap = Patch(
        torch.utils, "swap_tensors", mode.swap, "A swap changes the user's tensors, and bypasses modes."
    )
    with references_preserved(request.model):
        with patched([swap, mode.following_parameters()]), mode:
            request.model.to(request.device)
        after = ModelIndex(request.model).by_path
    copies = {path: mode.copy_in(reference.value) for path, reference in after.items()}
    parameters = [reference for reference in index.registered if reference.slot is ReferenceKind.PARAMETER]
    return Prediction(
        carries=lambda reference: copies.get(reference.path, True) is not None,
        splits=[
            pair
            for pair in shared_pairs(index)
            if pair.first in copies
            and pair.second in copies
            and copies[pair.first] is not copies[pair.second]
        ],
        replaces_parameters=any(after.get(each.path, each).value is not each.value for each in parameters),
    )


class _PretendedMove(TorchFunctionMode):
    """Lets a model's own `to` and `_apply` run. A "copy" is a second view of the same data, and a token."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._copies: dict[int, tuple[Tensor, object]] = {}

    def copy_in(self, value: object) -> object | None:
        """The token of the pretended copy that this tensor is a part of."""
        return self._copies.get(id(value), (None, None))[1]

    def following_parameters(self) -> Patch:
        make = nn.Parameter.__new__

        def new(kind: Any, data: Tensor | None = None, requires_grad: bool = True) -> Any:
            return self._mark(make(kind, data, requires_grad), self.copy_in(data))

        return Patch(nn.Parameter, "__new__", staticmethod(new), "No mode sees a tensor become a Parameter.")

    def swap(self, first: Tensor, second: Tensor) -> None:
        self._mark(first, self.copy_in(second))

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        given = [*args, *kwargs.values()]
        copy = next(filter(None, map(self.copy_in, given)), None)
        name = getattr(func, "__name__", "")
        if func is can_take_data:
            return copy is None or not backend_named(self._device.type).replaces_parameters
        if name == "__set__" or (
            name.endswith("_") and name[0] != "_" and name not in ("requires_grad_", "set_")
        ):
            return self._mark(args[0], self.copy_in(args[1]) if func == Tensor.data.__set__ else None)  # type: ignore[attr-defined]
        if func == Tensor.device.__get__ and copy:
            return self._device
        if name in ("to", "cuda", "type_as") and isinstance(args[0], Tensor):
            goes = name == "cuda" or any(map(self._names_device, given[1:]))
            return self._mark(args[0].detach(), self.copy_in(args[0]) or (object() if goes else None))
        if self._names_device(kwargs.get("device")):
            kwargs["device"], copy = "cpu", object()
        return self._mark(func(*args, **kwargs), copy)

    def _names_device(self, value: object) -> bool:
        named = type(value) in (str, type(self._device)) and str(value).startswith(self._device.type)
        return named or self.copy_in(value) is not None

    def _mark(self, value: Any, copy: object | None) -> Any:
        for tensor in value if isinstance(value, tuple | list) else [value]:
            if copy is not None and isinstance(tensor, Tensor):
                self._copies[id(tensor)] = tensor, copy
        return value
