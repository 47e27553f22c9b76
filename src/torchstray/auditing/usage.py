"""Which strays one call of a model reads, and where their old dtype spreads to."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchstray.analysis.history import Creation
from torchstray.analysis.stack import Phase, user_location
from torchstray.analysis.strays import Stray
from torchstray.compat.storage import disable_torch_function, memory_of
from torchstray.diagnose.findings import first_line
from torchstray.rules.names import TENSOR_UPLOADS
from torchstray.state.walk import tensors_among

Source = Stray | Creation
"""Where a dtype other than the model's comes from."""


class Usage(TorchFunctionMode):
    def __init__(self, strays: Iterable[Stray], dtype: torch.dtype | None) -> None:
        super().__init__()
        self.read: set[Stray] = set()
        self.copied: set[Stray] = set()
        self.clashes: dict[Source, dict[str, Any]] = {}
        """For each source whose dtype made an operation fail: the evidence."""
        self._dtype = dtype
        self._strays: dict[int, set[Stray]] = {}
        # The memory is kept so that its id is not used again.
        self._tainted: dict[int, tuple[object, set[Source]]] = {}
        self._made: dict[int, tuple[object, Creation]] = {}
        for stray in strays:
            for tensor in stray.tensors:
                self._strays.setdefault(id(memory_of(tensor)), set()).add(stray)
                self._taint(tensor, {stray})

    def creation_of(self, tensor: Tensor) -> Creation | None:
        """If this call made it from nothing."""
        return self._made.get(id(memory_of(tensor)), (None, None))[1]

    def widened(self, outputs: Iterable[Tensor]) -> set[Source]:
        """The sources whose old dtype reached these tensors."""
        return {stray for tensor in outputs for stray in self._taint_of(tensor)}

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        tensors = list(tensors_among([*args, *kwargs.values()]))
        for tensor in tensors:
            strays = self._strays.get(id(memory_of(tensor)), set())
            self.read |= strays
            if getattr(func, "__name__", "") in TENSOR_UPLOADS and tensor is args[0]:
                self.copied |= strays
        sources = self.widened(tensors)
        try:
            result = func(*args, **kwargs)
        except RuntimeError as error:
            if not sources:
                raise
            evidence = {"used_at": user_location(), "raises": first_line(error)}
            result = func(*self._cast(args), **{name: self._cast(value) for name, value in kwargs.items()})
            # Beside a stray, a tensor that the call made may only have taken on its dtype.
            blamed: set[Source] = {each for each in sources if isinstance(each, Stray)}
            self.clashes = dict.fromkeys(blamed or sources, evidence) | self.clashes
        if isinstance(result, Tensor) and not sources and (not tensors or self._is_wide(result)):
            creation = Creation(user_location(), getattr(func, "__name__", ""), Phase.FORWARD, moves=0)
            sources = {creation}
            if not tensors:
                self._made[id(memory_of(result))] = memory_of(result), creation
        for tensor in tensors_among([result]) if sources else ():
            self._taint(tensor, sources)
        return result

    def _is_wide(self, tensor: Tensor) -> bool:
        with disable_torch_function():
            return self._dtype is not None and tensor.is_floating_point() and tensor.dtype != self._dtype

    def _taint(self, tensor: Tensor, sources: set[Source]) -> None:
        if self._is_wide(tensor):
            memory = memory_of(tensor)
            self._tainted[id(memory)] = memory, sources | self._taint_of(tensor)

    def _taint_of(self, tensor: Tensor) -> set[Source]:
        return self._tainted.get(id(memory_of(tensor)), (None, set[Source]()))[1] if self._tainted else set()

    def _cast(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._cast, value))
        return value.to(self._dtype) if isinstance(value, Tensor) and self._taint_of(value) else value
