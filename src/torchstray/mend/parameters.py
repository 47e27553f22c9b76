"""Turning what was meant to be trained into parameters, and handing those to an optimizer."""

import copy
import weakref
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn, optim

from torchstray.compat.autograd import nodes_behind
from torchstray.compat.registration import drop_buffer, parameter_table
from torchstray.compat.scripting import is_scripted
from torchstray.compat.storage import disable_torch_function, storage_of
from torchstray.mend import own_code
from torchstray.mend.failures import naming
from torchstray.mend.members import adopted_members, free_name, is_trainable_leaf
from torchstray.mend.module_tree import ModuleTree
from torchstray.mend.plan import MovePlan
from torchstray.mend.policy import is_memoised, is_module, is_on_class, is_tensor
from torchstray.mend.record import amend, record_of
from torchstray.state.contents import MEMOISER
from torchstray.state.reference import Reference, ReferenceKind, subject_of
from torchstray.state.writing import Writer

Owned = tuple[nn.Module, Reference]


def take_over_class_members(tree: ModuleTree) -> bool:
    """Give the model its own copy of each layer or trainable tensor that it had from a class."""
    copies: dict[int, Any] = {id(module): module for module in tree.modules}
    changed = False
    for module, references in tree.members:
        wanted = {
            reference.attribute: None
            for reference in references
            if reference.attribute.slot is ReferenceKind.CLASS_ATTRIBUTE
            and type(reference.attribute.value) is not MEMOISER
            and (is_module(reference.value) or is_trainable_leaf(reference.value))
        }
        # A class's list of its own instances is a registry, and no part of any one of them.
        registries = {
            reference.attribute for reference in references if isinstance(reference.value, type(module))
        }
        for attribute in [attribute for attribute in wanted if attribute not in registries]:
            with naming("copy", tree.path(module, attribute)):
                vars(module)[attribute.key] = copy.deepcopy(attribute.value, copies)
            changed = True
    return changed


def promote(tree: ModuleTree, undo: ExitStack) -> None:
    """Make each leaf that needs gradients a Parameter. It stays the object that an optimizer may have."""
    leaves = [owned for owned in own_tensors(tree) if is_trainable_leaf(owned[1].value)]
    registered = {id(held) for module in tree.modules for held in parameter_table(module).values()}
    leaves = [(module, reference) for module, reference in leaves if id(reference.value) not in registered]
    # Assigning a Parameter registers it, and its name then refuses a plain tensor.
    stay_plain = {id(reference.value) for module, reference in leaves if _is_assigned(module, reference)}
    for module, reference in leaves:
        tensor, name, record = reference.value, reference.attribute.key, record_of(module)
        if _is_a_stored_input(module, reference):
            continue
        if id(tensor) not in stay_plain and type(tensor) is Tensor:
            tensor.__class__ = nn.Parameter
            undo.callback(setattr, tensor, "__class__", Tensor)
        is_parameter = isinstance(tensor, nn.Parameter) and id(tensor) not in stay_plain
        if is_parameter and reference is reference.attribute and id(tensor) not in registered:
            _register(module, reference)
            registered.add(id(tensor))
            amend(module, promoted=record.promoted | {name})
        else:
            amend(module, trainable=record.trainable | {name})


def _register(module: nn.Module, reference: Reference) -> None:
    if reference.slot is ReferenceKind.BUFFER:
        drop_buffer(module, reference.key)
    vars(module).pop(reference.key, None)
    parameter_table(module)[reference.key] = reference.value


def _is_assigned(module: nn.Module, reference: Reference) -> bool:
    if reference is not reference.attribute:
        return False
    # A class attribute or a slot of that name would be found before the parameter.
    kind, name = type(module), reference.key
    return own_code.reassigns(kind, name) or own_code.hands_on(kind, name) or hasattr(kind, name)


def _is_a_stored_input(module: nn.Module, reference: Reference) -> bool:
    return own_code.stores_argument(type(module), str(reference.attribute.key))


def own_tensors(tree: ModuleTree) -> list[Owned]:
    return [
        (module, reference)
        for module, references in tree.members
        if not is_scripted(module)  # Nothing can be registered in it.
        for reference in references
        if is_tensor(reference.value)
        and reference.slot is not ReferenceKind.PARAMETER
        and not is_on_class(reference)
        and not is_memoised(reference)
    ]


@dataclass
class GraphResults:
    """A model's tensors that are results of an autograd graph."""

    demoted: dict[Tensor, str] = field(default_factory=dict)
    """Each came from a leaf that nothing else holds, and should be a leaf itself. With its path."""
    broadcast: dict[Tensor, tuple[nn.Module, str]] = field(default_factory=dict)
    """Leaves that are held only through an expanded view, with that view's module and path."""
    derived: list[str] = field(default_factory=list)
    """The paths of those that cannot be mended."""

    @classmethod
    def of(cls, tree: ModuleTree, trained: Collection[int]) -> "GraphResults":
        """`trained` has the ids of what an optimizer holds."""
        held = {id(reference.value) for _, references in tree.members for reference in references} | set(
            trained
        )
        tensors = [owned for owned in own_tensors(tree) if _graph_node(owned[1].value) is not None]
        graph_nodes = {_graph_node(reference.value) for _, reference in tensors}
        results = cls()
        for module, reference in tensors:
            _, *earlier = nodes_behind([reference.value])
            leaves = [node.variable for node in earlier if hasattr(node, "variable")]
            passes_another = not graph_nodes.isdisjoint(earlier)
            is_orphan = len(leaves) == 1 and id(leaves[0]) not in held and not passes_another
            results._sort(module, reference, tree.path(module, reference), leaves, is_orphan)
        return results

    def _sort(
        self, module: nn.Module, reference: Reference, path: str, leaves: list[Tensor], is_orphan: bool
    ) -> None:
        tensor = reference.value
        is_view = any(storage_of(leaf) is storage_of(tensor) for leaf in leaves)
        is_cache = own_code.reassigns(type(module), str(reference.attribute.key))
        # A distribution derives such values as normalised logits, which free training would ruin.
        is_constrained = subject_of(reference) is not reference and not is_view
        if is_orphan and not is_constrained and (isinstance(leaves[0], nn.Parameter) or not is_cache):
            if is_view and tensor.numel() > leaves[0].numel():
                self.broadcast[leaves[0]] = module, reference.path
            else:
                self.demoted[tensor] = path
        elif not is_cache and not is_view:  # A view follows its parameter, in training and in a move.
            self.derived.append(path)

    def restore(self, root: nn.Module) -> bool:
        """Give the model a leaf for each demoted parameter, and say whether there were any."""
        for leaf, (module, path) in self.broadcast.items():
            vars(module)[free_name(module, path)] = leaf
        if self.demoted:
            plan, writer = MovePlan(), Writer()
            plan.add(root)
            plan.close()
            for tensor, path in self.demoted.items():
                if (node := plan.graph.find(tensor)) is not None:
                    with naming("make a parameter of", path):
                        writer.replace(node, tensor.detach().clone().requires_grad_())
        return bool(self.demoted or self.broadcast)


def _graph_node(tensor: Tensor) -> Any:
    with disable_torch_function():
        return tensor.grad_fn


def held_by(optimizer: optim.Optimizer) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


def add_to_optimizer(tree: ModuleTree, optimizers: tuple[optim.Optimizer, ...], undo: ExitStack) -> None:
    """New parameters join the first group of the first optimizer. One more would break its scheduler."""
    if not optimizers:
        return
    held = set().union(*map(held_by, optimizers))
    new = {id(tensor): (name, tensor) for name, tensor in _adopted_parameters(tree) if id(tensor) not in held}
    group = optimizers[0].param_groups[0]
    for key, additions in zip(("param_names", "params"), zip(*new.values(), strict=True), strict=False):
        if key in group:
            undo.callback(group[key].__delitem__, slice(len(group[key]), None))
            group[key].extend(additions)
    for module in tree.modules:
        known = [reference for reference in record_of(module).optimizers if reference() is not None]
        amend(module, optimizers=tuple(dict.fromkeys([*known, *map(weakref.ref, optimizers)])))


def _adopted_parameters(tree: ModuleTree) -> Iterator[tuple[str, Tensor]]:
    adopted: set[int] = set()
    for module in tree.modules:
        for member in adopted_members(module).values():
            adopted.update(map(id, member.parameters() if is_module(member) else [member]))
    for name, parameter in tree.root.named_parameters():
        if id(parameter) in adopted and parameter.requires_grad:
            yield name, parameter
