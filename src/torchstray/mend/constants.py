"""The constants of a model, in the groups about which a repair decides as one, and where they flow."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from torchstray.compat.storage import memory_of
from torchstray.mend import own_code
from torchstray.mend.module_tree import ModuleTree
from torchstray.mend.policy import is_tensor
from torchstray.mend.record import amend, record_of
from torchstray.state.reference import REGISTERED_SLOTS, Reference, subject_of
from torchstray.state.tags import device_of
from torchstray.state.walk import tensors_among


@dataclass(frozen=True)
class Constant:
    """One tensor or distribution, in every instance of one class."""

    owner: type
    path: str


Sources = frozenset[Constant]


def constants_in(tree: ModuleTree) -> Iterator[tuple[Constant, nn.Module, Tensor]]:
    """A second name for a registered tensor is no constant: it goes wherever that one goes."""
    tensors = [
        (module, held) for module, references in tree.members for held in references if is_tensor(held.value)
    ]
    registered = {id(memory_of(held.value)) for _, held in tensors if held.slot in REGISTERED_SLOTS}
    for module, reference in tensors:
        if id(memory_of(reference.value)) not in registered and not reference.value.requires_grad:
            yield Constant(type(module), subject_of(reference).path), module, reference.value


def decide(tree: ModuleTree, decision: str, chosen: Collection[Constant]) -> None:
    """Add the chosen constants to `left` or `uncast`, in the record of each module that has them."""
    for constant, module, _ in constants_in(tree) if chosen else ():
        if constant in chosen:
            amend(module, **{decision: getattr(record_of(module), decision) | {constant.path}})


def evidently_for_the_cpu(tree: ModuleTree) -> set[Constant]:
    """What can be told without running the model."""
    return {
        Constant(type(module), reference.path)
        for module, references in tree.members
        for reference in references
        if reference is reference.attribute and _is_for_the_cpu(type(module), reference)
    }


def _is_for_the_cpu(owner: type, reference: Reference) -> bool:
    if reference.slot in REGISTERED_SLOTS or not is_tensor(reference.value):
        return False
    return own_code.reads_as_array(owner, reference.key) or (
        could_be_lengths(reference.value) and own_code.passes_to_host_function(owner, reference.key)
    )


def could_be_lengths(tensor: Tensor) -> bool:
    return tensor.dim() == 1 and not tensor.is_floating_point()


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
        operands = [(tensor, self._sources_of(tensor)) for tensor in tensors_among([*args, *kwargs.values()])]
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
            for tensor in tensors_among([result]):
                self._sources[memory_of(tensor)] = behind
        return result

    def _sources_of(self, tensor: Tensor) -> Sources | None:
        sources: Sources | None = self._sources.get(memory_of(tensor))
        return sources


def _union(all_sources: Iterable[Sources | None]) -> Sources:
    return frozenset[Constant]().union(*filter(None, all_sources))
