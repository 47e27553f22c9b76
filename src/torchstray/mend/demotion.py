"""Telling `nn.Parameter(x) * 0.1`, which was meant to be trained, from a value that was derived once."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from torchstray.analysis.strays import subject_of
from torchstray.compat.storage import disable_torch_function, storage_of
from torchstray.mend import own_code
from torchstray.mend.failures import naming
from torchstray.mend.homes import ModuleTree
from torchstray.mend.members import free_name
from torchstray.mend.promotion import own_tensors
from torchstray.mend.survey import MovePlan
from torchstray.state.holding import Reference
from torchstray.state.writing import Writer


@dataclass
class Computed:
    """A model's tensors that are results of an autograd graph."""

    demoted: dict[Tensor, str] = field(default_factory=dict)
    """Each came from a leaf that nothing else holds, and should be a leaf itself. With its path."""
    broadcast: dict[Tensor, tuple[nn.Module, str]] = field(default_factory=dict)
    """Leaves that are held only through an expanded view, with that view's module and path."""
    derived: list[str] = field(default_factory=list)
    """The paths of those that cannot be mended."""

    @classmethod
    def of(cls, household: ModuleTree, trained: Collection[int]) -> "Computed":
        """`trained` has the ids of what an optimizer holds."""
        held = {id(holding.value) for _, holdings in household.members for holding in holdings} | set(trained)
        results = [owned for owned in own_tensors(household) if _graph_node(owned[1].value) is not None]
        graph_nodes = {_graph_node(holding.value) for _, holding in results}
        computed = cls()
        for module, holding in results:
            leaves, passes_another = _sources(holding.value, graph_nodes)
            is_orphan = len(leaves) == 1 and id(leaves[0]) not in held and not passes_another
            computed._sort(module, holding, household.path(module, holding), leaves, is_orphan)
        return computed

    def _sort(
        self, module: nn.Module, holding: Reference, path: str, leaves: list[Tensor], is_orphan: bool
    ) -> None:
        tensor = holding.value
        is_view = any(storage_of(leaf) is storage_of(tensor) for leaf in leaves)
        is_cache = own_code.reassigns(type(module), str(holding.attribute.key))
        # A distribution derives such values as normalised logits, which free training would ruin.
        is_constrained = subject_of(holding) is not holding and not is_view
        if is_orphan and not is_constrained and (isinstance(leaves[0], nn.Parameter) or not is_cache):
            if is_view and tensor.numel() > leaves[0].numel():
                self.broadcast[leaves[0]] = module, holding.path
            else:
                self.demoted[tensor] = path
        elif not is_cache and not is_view:  # A view follows its parameter, in training and in a move.
            self.derived.append(path)

    def restore(self, root: nn.Module) -> bool:
        """Give the model a leaf for each demoted parameter, and say whether there were any."""
        for leaf, (module, path) in self.broadcast.items():
            vars(module)[free_name(module, path)] = leaf
        if self.demoted:
            survey, writer = MovePlan(), Writer()
            survey.add(root)
            survey.close()
            for tensor, path in self.demoted.items():
                if (node := survey.references.find(tensor)) is not None:
                    with naming("make a parameter of", path):
                        writer.replace(node, tensor.detach().clone().requires_grad_())
        return bool(self.demoted or self.broadcast)


def _graph_node(tensor: Tensor) -> Any:
    with disable_torch_function():
        return tensor.grad_fn


def _sources(tensor: Tensor, others: Collection[Any]) -> tuple[list[Tensor], bool]:
    """The leaves behind a tensor, and whether it was computed from one of the `others`."""
    start = _graph_node(tensor)
    leaves, seen, pending = [], {start}, [start]
    while pending:
        node = pending.pop()
        if hasattr(node, "variable"):
            leaves.append(node.variable)
        earlier = {source for source, _ in node.next_functions if source is not None} - seen
        seen |= earlier
        pending += earlier
    return leaves, any(node in others for node in seen if node is not start)
