"""Following constants through one call of a model."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from torchstray.analysis.model_index import memory_of
from torchstray.mend.constants import Constant
from torchstray.state.tags import device_of

Sources = frozenset[Constant]


class Provenance(TorchFunctionMode):
    """Knows, for each tensor that owes nothing to the inputs or the weights, which constants it came from."""

    def __init__(self, constants: Iterable[tuple[Constant, Tensor]]) -> None:
        super().__init__()
        self.used: set[Constant] = set()
        self.refused_on_device: Sources = frozenset()
        """Behind the operands of the last call that failed, by where those operands were."""
        self.refused_on_cpu: Sources = frozenset()
        self._sources = WeakIdKeyDictionary()
        for constant, tensor in constants:
            self._sources[memory_of(tensor)] = (self._sources_of(tensor) or frozenset()) | {constant}

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        operands = [(tensor, self._sources_of(tensor)) for tensor in _tensors([args, list(kwargs.values())])]
        try:
            result = func(*args, **kwargs)
        except Exception:
            on_cpu = [(device_of(tensor).type == "cpu", sources) for tensor, sources in operands]
            self.refused_on_cpu = _union(sources for is_cpu, sources in on_cpu if is_cpu)
            self.refused_on_device = _union(sources for is_cpu, sources in on_cpu if not is_cpu)
            raise
        behind = _union(sources for _, sources in operands)
        if getattr(func, "__name__", "") != "__get__" or isinstance(result, Tensor):
            self.used |= behind
        if all(sources is not None for _, sources in operands):
            for tensor in _tensors(result):
                self._sources[memory_of(tensor)] = behind
        return result

    def _sources_of(self, tensor: Tensor) -> Sources | None:
        sources: Sources | None = self._sources.get(memory_of(tensor))
        return sources


def _union(all_sources: Iterable[Sources | None]) -> Sources:
    return frozenset[Constant]().union(*filter(None, all_sources))


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)
